"""The protocol that a benchmark suite implements."""

from collections.abc import Sequence
from typing import Any, Protocol

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.report.hooks import ReportHooks
from pytest_modeleval.tasks.base import Task


class Suite(ReportHooks, Protocol):
    """A set of tasks with its own rankings and report sections."""

    #: The value of `suite` in the extras of the suite's results, and the name that selects all of its tasks.
    name: str

    def create_tasks(self, settings: Settings) -> Sequence[Task[Any]]:
        """Return new instances of the suite's tasks for a run with `settings`."""
