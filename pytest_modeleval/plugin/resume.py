"""--modeleval-resume: check that this command line and project may finish a stored run, and reopen its directory."""

import shlex
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import pytest

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ConfigurationError, ModelevalError
from pytest_modeleval.core.formatting import escape_control_characters, format_truncated_list
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import Result
from pytest_modeleval.plugin.node_ids import parse_cell_key
from pytest_modeleval.plugin.options import FINISHED_ROWS_INPUT, get_worker_input, read_settings, set_run_id
from pytest_modeleval.plugin.project_source import compute_input_hashes, get_project_source
from pytest_modeleval.plugin.rerun_commands import CommandBuilder, get_selection
from pytest_modeleval.plugin.resume_arguments import get_restored_arguments
from pytest_modeleval.plugin.stored_options import format_settings, format_stored_options, get_changeable_options
from pytest_modeleval.storage.recovery import InterruptedRun
from pytest_modeleval.storage.run_directory import RUN_FILE, Inputs, RunDirectory, lock_run, read_run

_PLUGIN_NAME = "modeleval-resume"
_UNVERIFIED_MESSAGE = f"The cache directory has no record that you started this run, so its {RUN_FILE} is not trusted"


def describe_inputs(config: pytest.Config, settings: Settings, node_ids: Sequence[str]) -> Inputs:
    """Return the inputs that must be unchanged when the run of the tests `node_ids` is resumed."""
    model_hashes = compute_input_hashes(config, settings)
    return Inputs(selection=get_selection(config), models=model_hashes, cells=_compute_cells_hash(node_ids))


def get_finished_rows(config: pytest.Config) -> list[Result]:
    """Return the rows that the resumed run had finished, also on an xdist worker. A new run has none."""
    if resume_state := ResumeState.find(config):
        return resume_state.interrupted_run.finished
    return list(map(Result.from_json, get_worker_input(config, FINISHED_ROWS_INPUT) or ()))


def format_resume_error(config: pytest.Config, cause: object) -> str:
    """Return the message for `cause`, a change since the stored run that no argument can undo."""
    command = CommandBuilder(config, read_settings(config)).build_new_run_command()
    return f"--modeleval-resume: {cause}. Undo that, or start a new run:\n{command}"


class ResumeState:
    """The resumed run in `directory`, in the process that writes its files. Only `reopen_directory` changes them."""

    @classmethod
    def start(cls, config: pytest.Config, directory: Path) -> None:
        """Lock and check the run in `directory`. Raise `pytest.UsageError` if it cannot be resumed."""
        try:
            config.pluginmanager.register(cls(config, directory), _PLUGIN_NAME)
        except (ModelevalError, OSError) as error:
            raise pytest.UsageError(escape_control_characters(str(error))) from None

    @classmethod
    def find(cls, config: pytest.Config) -> ResumeState | None:
        """Return the state that `start` has registered, if any."""
        state: ResumeState | None = config.pluginmanager.get_plugin(_PLUGIN_NAME)
        return state

    def __init__(self, config: pytest.Config, directory: Path) -> None:
        self._config = config
        self._directory = directory
        self._restored = get_restored_arguments(config)
        if not (directory / RUN_FILE).is_file():
            raise ConfigurationError(f"--modeleval-resume: {directory} is not a run directory: it has no {RUN_FILE}")
        run = read_run(directory)
        if not (run.run_id and run.inputs):
            raise ConfigurationError(
                f"--modeleval-resume: {directory} was written by a version that cannot resume; start a new run"
            )
        self._inputs = run.inputs
        set_run_id(config, run.run_id)
        self._settings = read_settings(config)
        config.add_cleanup(lock_run(run.run_id, directory))
        self._run = read_run(directory)  # the run may have finished before the lock was acquired
        self._require_same_arguments()
        if changes := list(self._list_file_changes()):
            raise ConfigurationError(format_resume_error(config, "; ".join(changes)))
        self.interrupted_run = InterruptedRun(directory, self._run)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        """Print the restored arguments. They are not part of the header, which --no-header would hide."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if not (reporter and self._restored.arguments):
            return
        message = f"modeleval: resuming with the stored arguments {shlex.join(self._restored.arguments)}"
        if self._restored.withheld_opt_ins and not self._restored.is_verified:
            message += f"\n{self._format_opt_in_hint()}"
        reporter.write_line(escape_control_characters(message))

    def reopen_directory(self, node_ids: Sequence[str]) -> RunDirectory:
        """Remove all but the finished rows from the run directory. `node_ids` must have the cells of the stored run."""
        if _compute_cells_hash(node_ids) != self._inputs.cells:
            cause = "the tests and datasets now give other cells than they did"
            if self._restored.withheld_opt_ins and not self._restored.is_verified:
                raise ConfigurationError(f"--modeleval-resume: {cause}. {self._format_opt_in_hint()}")
            raise ConfigurationError(format_resume_error(self._config, cause))
        directory = RunDirectory(self._directory, self._run)
        self.interrupted_run.reopen(directory)
        return directory

    def _format_opt_in_hint(self) -> str:
        builder = CommandBuilder(self._config, self._settings)
        command = builder.build_resume_command(self._directory, self._inputs.selection)
        return f"{_UNVERIFIED_MESSAGE} to permit downloads or cloud models. To permit them, review and run:\n{command}"

    def _require_same_arguments(self) -> None:
        """Raise unless the selection, and every option that affects the results, equal the stored ones."""
        stored, current = format_stored_options(self._run.options), format_settings(self._settings)
        changeable = get_changeable_options(stored)
        conflicts = {name: value for name, value in stored.items() if name not in changeable and value != current[name]}
        if self._settings.endpoints and set(self._settings.endpoints) <= set(str(stored["endpoint"]).split(",")):
            conflicts.pop("endpoint", None)  # the omitted endpoints may be down
        changes = [
            f"--modeleval-{name} was {_describe_value(value)}, and is {_describe_value(current[name])}"
            for name, value in conflicts.items()
        ]
        stored_selection, selection = self._inputs.selection, get_selection(self._config)
        if stored_selection != selection:
            old, new = " ".join(stored_selection.to_arguments()), " ".join(selection.to_arguments())
            changes.append(f"the selection was {old}, and is {new}")
        if not changes:
            return
        builder = CommandBuilder(self._config, self._settings)
        command = builder.build_resume_command(self._directory, stored_selection, conflicts)
        hint = "To finish that run"
        if not self._restored.is_verified:
            hint = f"{_UNVERIFIED_MESSAGE}. To finish that run, review and run"
        raise ConfigurationError(f"--modeleval-resume: {'; '.join(changes)}. {hint}:\n{command}")

    def _list_file_changes(self) -> Iterator[str]:
        if self._run.modeleval_version != (installed := version("pytest-modeleval")):
            yield f"pytest-modeleval changed from {self._run.modeleval_version} to {installed}"
        stored, current = self._inputs.models, compute_input_hashes(self._config, self._settings)
        if names := [name for name in stored | current if stored.get(name) != current.get(name)]:
            file_name = get_project_source(self._config).get_file_name(self._settings)
            yield f"{file_name} changed in {format_truncated_list(names)}"


def _compute_cells_hash(node_ids: Sequence[str]) -> str:
    return compute_hash(sorted({key for node_id in node_ids if (key := parse_cell_key(node_id))}))


def _describe_value(value: str | bool) -> str:
    if isinstance(value, bool):
        return "set" if value else "not set"
    return value
