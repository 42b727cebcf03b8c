"""The data that a test report carries from the process that ran the test to the recorder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_modeleval.core.results import CellKey, Result

_REPORT_ATTRIBUTE = "modeleval_payload"


@dataclass(frozen=True)
class ReportPayload:
    """The result of a cell, with everything else that the recorder needs to store it."""

    result: Result
    #: Whether `result` only states why one test did not evaluate its cell. It is stored if no other test does.
    is_placeholder: bool = False
    #: The text of the cell's new baseline file.
    baseline_entry: str | None = None
    #: The cells of the baseline that the project no longer has.
    deleted_cells: Sequence[CellKey] = ()
    #: The description of the machine that ran the test.
    host: dict[str, Any] | None = None

    def attach_to(self, report: pytest.TestReport, *, is_serialized: bool = False) -> None:
        """Attach this payload to `report`. With `is_serialized`, as JSON: xdist sends only built-in types."""
        if is_serialized:
            fields = [self.is_placeholder, self.baseline_entry, self.deleted_cells, self.host]
            setattr(report, _REPORT_ATTRIBUTE, [self.result.to_json(), json.dumps(fields)])
        else:
            setattr(report, _REPORT_ATTRIBUTE, self)

    @classmethod
    def detach_from(cls, report: pytest.TestReport) -> ReportPayload | None:
        """Remove and return the payload of `report`. pytest retains every report, and must not retain the samples."""
        attached = vars(report).pop(_REPORT_ATTRIBUTE, None)
        if isinstance(attached, ReportPayload | None):
            return attached
        result_json, fields_json = attached
        is_placeholder, baseline_entry, deleted_cells, host = json.loads(fields_json)
        return cls(Result.from_json(result_json), is_placeholder, baseline_entry, list(map(tuple, deleted_cells)), host)
