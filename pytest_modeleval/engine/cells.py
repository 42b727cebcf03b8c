"""The matrix of a run: one cell for each candidate, task mode and language."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.errors import ConfigurationError
from pytest_modeleval.core.results import CellKey, format_cell_id
from pytest_modeleval.tasks.discovery import Dataset


@dataclass(frozen=True, eq=False)
class Cell:
    """One model on one task mode in one language."""

    #: With the task's own context length and temperature, if it has any.
    candidate: Candidate
    dataset: Dataset
    #: The name of the candidates file, or None if only the command line selects this cell.
    listed_in: str | None = None

    @property
    def model(self) -> str:
        """The candidate's name."""
        return self.candidate.name

    @property
    def task(self) -> str:
        """The task's name."""
        return self.dataset.task.name

    @property
    def mode(self) -> str:
        """The task's mode."""
        return self.dataset.task.mode

    @property
    def language(self) -> str:
        """The dataset's language code."""
        return self.dataset.language

    @property
    def key(self) -> CellKey:
        """The model, task, mode and language."""
        return self.model, *self.dataset.key

    def __repr__(self) -> str:
        return format_cell_id(self.key)


def list_cell_keys(candidates: Sequence[Candidate], datasets: Sequence[Dataset]) -> set[CellKey]:
    """Return the keys of the cells that `candidates` select from `datasets`."""
    return {
        (candidate.name, *dataset.key)
        for candidate in candidates
        for dataset in datasets
        if _selects_dataset(candidate, dataset)
    }


def build_cells(
    candidate: Candidate, datasets: Sequence[Dataset], listed_cells: Collection[CellKey], file_name: str
) -> list[Cell]:
    """Return the cells that `candidate` selects from `datasets`. Those in `listed_cells` get `listed_in=file_name`.

    Raises `ConfigurationError` if the candidate names a task or a language that has no dataset.
    """
    for name in candidate.tasks:
        if not any(name in dataset.task.selectors for dataset in datasets):
            hint = f"an empty datasets/{name.partition(':')[0]}/task.yaml gives a built-in task its packaged data"
            raise ConfigurationError(f"{candidate.name}: there is no dataset for the task {name!r}; {hint}")
    languages = {
        dataset.language.lower(): dataset.language for dataset in datasets if _selects_task(candidate, dataset)
    }
    for code in candidate.languages:
        if code not in languages:
            available = ", ".join(languages.values())
            raise ConfigurationError(f"{candidate.name}: no dataset in the language {code!r}; there are {available}")
    cells = []
    for dataset in datasets:
        if _selects_dataset(candidate, dataset):
            listed_in = file_name if (candidate.name, *dataset.key) in listed_cells else None
            cells.append(Cell(dataset.task.apply_defaults(candidate), dataset, listed_in))
    return cells


def _selects_task(candidate: Candidate, dataset: Dataset) -> bool:
    if not candidate.tasks:
        return not dataset.task.is_opt_in
    return not set(dataset.task.selectors).isdisjoint(candidate.tasks)


def _selects_dataset(candidate: Candidate, dataset: Dataset) -> bool:
    selects_language = not candidate.languages or dataset.language.lower() in candidate.languages
    return selects_language and _selects_task(candidate, dataset)
