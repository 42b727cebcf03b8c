"""Explain why a cell failed the gate, for the failure message of its test."""

import json
from collections.abc import Iterator

from pytest_modeleval.analysis.comparison import Comparison
from pytest_modeleval.core.formatting import escape_control_characters, format_count, format_single_line
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.sections.gate import describe_changes, format_accuracy_change
from pytest_modeleval.report.sections.samples import build_attempt_record, list_flipped_attempts, truncate_middle

FLIPPED_HEADING = "Samples that flipped"
_MAX_SAMPLE_COUNT = 10
_MAX_FIELD_CHARACTERS = 400


def format_gate_reason(row: Result) -> str:
    """Return the reason for the verdict on `row`, or "" if it was not compared."""
    comparison = Comparison.from_result(row)
    return escape_control_characters(comparison.reason) if comparison else ""


def explain_gate_failure(row: Result) -> Iterator[str]:
    """Yield the lines that explain the verdict on `row`: statistics, changes, commands and flipped samples."""
    if comparison := Comparison.from_result(row):
        lines = [f"{row.cell_id}: {comparison.reason}", *_explain_comparison(comparison), *_list_flipped_samples(row)]
        yield from map(format_single_line, lines)


def _explain_comparison(comparison: Comparison) -> Iterator[str]:
    if comparison.n:
        interval_kind = "paired" if comparison.paired else "unpaired"
        yield (
            f"Accuracy: {comparison.old:.3f} -> {comparison.new:.3f} on {format_count(comparison.n, 'sample')}; "
            f"in points, with a 95% {interval_kind} interval: {format_accuracy_change(comparison)}"
        )
    if comparison.repeat_range:
        yield "Range over the repeats: {:.3f} to {:.3f}".format(*comparison.repeat_range)
    if comparison.recheck_count:
        attempts = format_count(comparison.recheck_count, "attempt")
        yield f"Rechecked in isolation: {attempts}; the statistics use those replies"
    if changes := list(describe_changes(comparison)):
        yield "What changed:"
        yield from (f"  {change}" for change in changes)
    elif comparison.verdict == "drift":
        yield "What changed: nothing that is recorded; check the server's own settings and its build"
    if comparison.rerun_command:
        yield "To rerun this cell:"
        yield f"  {comparison.rerun_command}"
    if comparison.fix_command:
        yield "To record it as the baseline:"
        yield f"  {comparison.fix_command}"


def _list_flipped_samples(row: Result) -> Iterator[str]:
    attempts = list_flipped_attempts(row)
    if len(attempts) > _MAX_SAMPLE_COUNT:
        yield f"{FLIPPED_HEADING}, the first {_MAX_SAMPLE_COUNT} of {len(attempts)}:"
    elif attempts:
        yield f"{FLIPPED_HEADING}:"
    for record in map(build_attempt_record, attempts[:_MAX_SAMPLE_COUNT]):
        yield f"  sample {record.title}"
        for label, text in record.fields:
            quoted_text = json.dumps(truncate_middle(text, _MAX_FIELD_CHARACTERS), ensure_ascii=False)
            yield f"    {label + ':':<10} {quoted_text}"
