"""Find the datasets of a run: each task directory that exists, with its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ConfigurationError, InputError, find_closest_match, format_unknown_name
from pytest_modeleval.core.yaml_reader import YamlFile
from pytest_modeleval.scorers.base import Scorer
from pytest_modeleval.tasks.base import Task
from pytest_modeleval.tasks.custom import CustomTask
from pytest_modeleval.tasks.dataset import find_languages, get_packaged_datasets_directory
from pytest_modeleval.tasks.definition import DefinitionSource, define_task, validate_task_name

#: The modes of one task.
type Modes = Sequence[Task[Any]]

_TASK_FILE_NAMES = ("task.yaml", "task.yml")
# A file with any other suffix may be a misnamed dataset.
_NON_DATA_SUFFIXES = (".yaml", ".yml", ".txt", ".md")


@dataclass(frozen=True, eq=False)
class Dataset:
    """One task mode in one language."""

    task: Task[Any]
    language: str
    #: The dataset file. For a suite's task, the directory that may hold its files.
    path: Path

    @property
    def key(self) -> tuple[str, str, str]:
        """The task, mode and language."""
        return self.task.name, self.task.mode, self.language


@dataclass(frozen=True)
class Catalog:
    """The datasets that a run can select."""

    #: In execution order.
    datasets: Sequence[Dataset]
    #: Every name that selects a task or one of its modes, whether or not the task has data.
    selectors: Sequence[str]


def find_datasets(
    settings: Settings,
    registered_tasks: Mapping[str, Modes],
    scorers: Mapping[str, type[Scorer]],
    suite_tasks: Sequence[Task[Any]] = (),
) -> Catalog:
    """Return the datasets in the directory `settings.datasets`, then one for each of `suite_tasks`.

    This reads each task.yaml, but no data. A user's task overrides a suite's task, or a suite, of the same name.
    """
    root = settings.datasets
    if not root.is_dir():
        raise InputError(root, None, "no such directory of datasets")
    tasks = dict(registered_tasks)
    suite_task_names = {task.name for task in suite_tasks}
    files_by_task: dict[str, dict[str, Path]] = {}
    directories: dict[str, Path] = {}
    for directory in sorted(path for path in root.iterdir() if path.is_dir() and path.name[0] not in "._"):
        name = directory.name.lower()
        if name in directories and (name in tasks or name in suite_task_names):
            cause = f"differs only in letter case from the directory {directories[name].name}; keep one"
            raise InputError(directory, None, cause)
        directories.setdefault(name, directory)
        task_file = _find_task_file(directory)
        if task_file:
            tasks[name] = _read_task_file(name, task_file, tasks.get(name, ()), scorers)
        if name in tasks:
            files_by_task[name] = _find_dataset_files(directory, tasks[name][0], has_task_file=task_file is not None)
        elif not settings.tasks and name not in suite_task_names and find_languages(directory):
            match = find_closest_match(name, registered_tasks)
            hint = f"; did you mean {match!r}?" if match else ""
            raise InputError(directory, None, f"has no task.yaml, and {directory.name!r} is no built-in task{hint}")

    entries = [(task, files_by_task.get(name, {})) for name, modes in tasks.items() for task in modes]
    for task in suite_tasks:
        if task.name not in tasks:
            task.has_suite_selector = task.suite not in tasks
            entries.append((task, {task.language: directories.get(task.name, root / task.name)}))
    selectors = list(dict.fromkeys(name for task, _ in entries for name in task.selectors))
    for name in settings.tasks:
        if name not in selectors:
            raise ConfigurationError(f"--modeleval-tasks: {format_unknown_name('task', name, selectors)}")
    datasets = [Dataset(task, language, path) for task, files in entries for language, path in files.items()]
    return Catalog(datasets, selectors)


def _find_task_file(directory: Path) -> Path | None:
    paths = [path for path in sorted(directory.iterdir()) if path.name.lower() in _TASK_FILE_NAMES]
    if len(paths) > 1:
        raise InputError(paths[1], None, f"defines the same task as {paths[0].name}; keep one")
    return paths[0] if paths else None


def _read_task_file(name: str, path: Path, registered_modes: Modes, scorers: Mapping[str, type[Scorer]]) -> Modes:
    if registered_modes and isinstance(registered_modes[0], CustomTask):
        raise InputError(path, None, f"a hook defines the task {name!r} too; keep one")
    try:
        validate_task_name(name)
    except ValueError as error:
        raise InputError(path.parent, None, str(error)) from None
    file = YamlFile(path, verbatim_key="schema", prose_keys=("prompt", "system", "rubric", "pattern"))
    data = file.data or {}
    if isinstance(data, dict) and isinstance(modes := data.get("modes"), dict):
        data["modes"] = {mode: modes.get(mode, {}) for mode in file.get_keys("modes")}  # a mode may override no key
    return define_task(name, data, DefinitionSource(file.make_error, path.parent, scorers), registered_modes)


def _find_dataset_files(directory: Path, task: Task[Any], *, has_task_file: bool) -> dict[str, Path]:
    """Return the dataset files by language. A built-in task with a task.yaml and no data uses the packaged data."""
    if files := find_languages(directory, task.language):
        return files
    packaged_directory = get_packaged_datasets_directory() / task.name
    has_other_files = any(
        path.name[0] != "." and path.suffix.lower() not in _NON_DATA_SUFFIXES for path in directory.iterdir()
    )
    if has_task_file and packaged_directory.is_dir() and not has_other_files:
        return find_languages(packaged_directory, task.language)
    raise InputError(directory, None, "holds no dataset.jsonl or dataset.csv, nor one such as dataset.de.jsonl")
