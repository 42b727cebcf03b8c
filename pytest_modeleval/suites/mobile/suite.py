"""The Mobile Device Benchmark Set as a `Suite`: its tasks and its report hooks."""

from collections.abc import Sequence
from typing import Any

from pytest_modeleval.config.settings import Criteria, Settings
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import Section
from pytest_modeleval.suites.mobile import report, summary
from pytest_modeleval.suites.mobile.protocol import SUITE_NAME
lazy from pytest_modeleval.suites.mobile.base import MobileTask
lazy from pytest_modeleval.suites.mobile.bfcl import Irrelevance, Multiple
lazy from pytest_modeleval.suites.mobile.bfcl_multi_turn import MultiTurn
lazy from pytest_modeleval.suites.mobile.gpqa import Gpqa
lazy from pytest_modeleval.suites.mobile.ifbench import IfBench
lazy from pytest_modeleval.suites.mobile.math500 import Math500
lazy from pytest_modeleval.suites.mobile.omniscience import Omniscience

_RANKING_NAME = "mobile set"


class MobileSuite:
    """The `Suite` implementation of the mobile set."""

    name = SUITE_NAME

    def create_tasks(self, settings: Settings) -> list[MobileTask[Any]]:
        """Return new instances of the set's tasks. MATH-500 uses the judge if `settings` names one."""
        return create_mobile_tasks(has_judge=bool(settings.judge))

    def label_results(self, results: Sequence[Result]) -> list[Result]:
        """Return `results`, with the configuration added to the tag of each model that ran in several."""
        return summary.label_configurations(results)

    def get_ranking_groups(self, results: Sequence[Result]) -> dict[str, list[Result]]:
        """Return one group: the `results` of the models that have an overall score."""
        models = summary.group_mobile_results(results).values()
        return {_RANKING_NAME: [*cells for cells in models if not summary.get_missing_score_reason(cells)]}

    def is_eligible(self, results: Sequence[Result]) -> bool:
        """Return False if `results` show that the model exceeds the memory limit."""
        return not summary.is_too_large(results)

    def build_report_sections(self, results: Sequence[Result], criteria: Criteria) -> list[Section]:
        """Return the set's section, which has no blocks if none of `results` belongs to the set."""
        return [report.build_section(results, criteria)]


def create_mobile_tasks(*, has_judge: bool) -> list[MobileTask[Any]]:
    """Return new task instances. Each run needs its own, because a task holds worker processes and prompts."""
    return [Multiple(), MultiTurn(), Irrelevance(), IfBench(), Gpqa(), Math500(has_judge=has_judge), Omniscience()]
