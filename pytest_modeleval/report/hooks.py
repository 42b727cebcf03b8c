"""The hooks through which a benchmark suite extends the report."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import Section


class ReportHooks(Protocol):
    """The part of a suite that the report calls. Each hook also receives results from outside the suite."""

    def label_results(self, results: Sequence[Result]) -> Sequence[Result]:
        """Return `results` in the same order, with a distinct `model_tag` for each configuration of a model."""

    def get_ranking_groups(self, results: Sequence[Result]) -> Mapping[str, Sequence[Result]]:
        """Return the subsets of `results` that get a ranking of their own, by ranking name."""

    def is_eligible(self, results: Sequence[Result]) -> bool:
        """Return whether the model that produced `results` may be recommended."""

    def build_report_sections(self, results: Sequence[Result], criteria: Criteria) -> Iterable[Section]:
        """Return the suite's sections for `results`, evaluated by `criteria`."""
