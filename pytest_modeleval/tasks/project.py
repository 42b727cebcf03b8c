"""The record that every kind of project file is loaded into."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.results import CellKey
from pytest_modeleval.tasks.discovery import Dataset


@dataclass(frozen=True, slots=True, kw_only=True)
class Project:
    """The models and datasets of a run."""

    #: The candidates that the options select, in the order of the file.
    candidates: Sequence[Candidate]
    judge: Candidate | None
    #: The judge without --modeleval-num-ctx applied, for tasks that define their own context length.
    long_context_judge: Candidate | None
    datasets: Sequence[Dataset]
    #: The candidates of the file, whatever the options select.
    listed_candidates: Sequence[Candidate] = ()
    #: The cells of `listed_candidates`. None if they are unknown, in which case the baseline is never pruned.
    listed_cells: Set[CellKey] | None = None
    #: Candidates that count as named on the command line, which is the opt-in for a cloud model.
    opt_in_names: Sequence[str] = ()
    #: How a message refers to the `max_tokens` setting, if the file is not a candidates.yaml.
    max_tokens_hint: str | None = None
