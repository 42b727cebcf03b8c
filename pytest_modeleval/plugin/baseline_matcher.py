"""The value of the `baseline` fixture."""

from typing import override

from pytest_modeleval.analysis.comparison import Comparison
from pytest_modeleval.core.results import Result


class BaselineMatcher:
    """Equals every result that passed the gate. The gate decides earlier, while the model is loaded for a recheck."""

    def __init__(self) -> None:
        #: The last result that compared unequal. The test report explains its failure.
        self.rejected_result: Result | None = None

    @override
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        comparison = Comparison.from_result(other)
        if comparison and comparison.is_failure:
            self.rejected_result = other
            return False
        return True

    @override
    def __repr__(self) -> str:
        return "<baseline>"
