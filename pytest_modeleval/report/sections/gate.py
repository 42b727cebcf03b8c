"""The headline, and the sections that compare the results with the baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.comparison import Comparison, compute_pooled_verdicts
from pytest_modeleval.core.formatting import format_count, format_in_points, format_truncated_list
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import (
    Block,
    Collapsible,
    Command,
    Heading,
    Section,
    Severity,
    StyledValue,
    Table,
    TableCell,
    Text,
    format_number,
)
from pytest_modeleval.report.sections import smoke
from pytest_modeleval.report.sections.samples import format_cell_name, get_anchor, list_flipped_attempts
from pytest_modeleval.storage.run_directory import RunLevelFailure

_VERDICT_SEVERITIES: dict[str, Severity] = {"drift": "failure", "unchecked": "failure", "cannot tell": "warning"}
_VERDICT_LABELS = {
    "drift": "drifted",
    "unchecked": "could not be checked",
    "cannot tell": "cannot tell",
    "held": "held",
    "recorded": "recorded",
    "not gated": "from different prompts",
}
_COMPARISON_HEADER = ("verdict", "n", "old", "new", "points (95%)", "notes")
_MAX_COMMAND_COUNT = 3
_MAX_SAMPLE_ID_CHARACTERS = 40
# Values of pytest.ExitCode, which this layer may not import.
_EXIT_TESTS_FAILED, _EXIT_INTERRUPTED = 1, 2

type _ComparedCell = tuple[Result, Comparison]


class GateSummary:
    """The verdicts on `rows`, together with the run-level `failures`.

    `is_gated` means that `rows` are all the cells that a gate checked, so that this is the verdict of that gate.
    """

    def __init__(self, rows: Sequence[Result], failures: Sequence[RunLevelFailure], *, is_gated: bool) -> None:
        self._rows = rows
        self._failures = failures
        self._is_gated = is_gated
        self._cells = [(row, comparison) for row in rows if (comparison := Comparison.from_result(row))]
        self._pooled_verdicts = compute_pooled_verdicts(rows)
        self._failed_cells = [(row, comparison) for row, comparison in self._cells if comparison.is_failure]
        self._failed_model_count = sum(comparison.is_failure for comparison in self._pooled_verdicts.values())
        self._has_errors = any(row.status == "error" for row in rows)
        self.has_failed = bool(failures or self._failed_cells or self._failed_model_count)

    def build_headline(self, *, exit_status: int | None, is_smoke: bool) -> Text:
        """Return the first line of the report. `exit_status` is pytest's, or None unless the rows are of one run."""
        cell_counts = self._describe_cell_counts()
        exit_note = self._describe_exit_status(exit_status)
        if self._cells or (self._is_gated and self.has_failed):
            return self._build_gate_headline(cell_counts, exit_note)
        if is_smoke and not self._is_gated:
            details = _join_sentences(cell_counts, exit_note)
            return smoke.build_headline(self._rows, details, has_failed=self.has_failed or bool(exit_status))
        cause = "no cell ran" if self._is_gated else "no baseline is configured"
        text = _join_sentences(cell_counts, f"Nothing was gated: {cause}.", exit_note)
        return Text(text, "failure" if self.has_failed or self._has_errors or exit_note else "")

    def build_failure_section(self) -> Section:
        """Return the run-level failures, the failed cells and the failed pooled verdicts, with commands to fix them."""
        blocks: list[Block] = []
        for failure in self._failures:
            blocks.append(Text(failure.text, "failure"))
            if failure.fix_command:
                blocks.append(Command("To fix it:", failure.fix_command))
        if self._failed_cells:
            blocks += [_build_cell_table(self._failed_cells), *self._build_commands()]
        blocks += self._build_pooled_table(is_failure=True)
        return Section("Failures", blocks, in_markdown=True, in_terminal=True)

    def build_comparison_section(self) -> Section:
        """Return the verdicts that do not fail. Cells without a change or a note are only on the page."""
        passed_cells = [(row, comparison) for row, comparison in self._cells if not comparison.is_failure]
        blocks: list[Block] = []
        if notable_cells := [(row, comparison) for row, comparison in passed_cells if _is_notable(comparison)]:
            blocks.append(_build_cell_table(notable_cells))
        if other_cells := [(row, comparison) for row, comparison in passed_cells if not _is_notable(comparison)]:
            title = f"{format_count(len(other_cells), 'cell')} without changes or notes"
            blocks.append(Collapsible(title, [_build_cell_table(other_cells)]))
        blocks += self._build_pooled_table(is_failure=False)
        has_visible_blocks = any(not isinstance(block, Collapsible) for block in blocks)
        return Section("Baseline comparison", blocks, in_markdown=has_visible_blocks, in_terminal=has_visible_blocks)

    def _describe_cell_counts(self) -> str:
        status_counts = Counter(row.status for row in self._rows)
        unmeasured_counts = {"failed": status_counts["error"], "skipped": status_counts["skipped"]}
        measured_count = len(self._rows) - sum(unmeasured_counts.values())
        phrases = [f"{format_count(measured_count, 'cell')} measured"]
        phrases += [f"{count} {label}" for label, count in unmeasured_counts.items() if count]
        return f"{', '.join(phrases)}."

    def _describe_exit_status(self, exit_status: int | None) -> str:
        """Return a sentence that explains `exit_status`, or "" if it is a success or the results explain it."""
        if exit_status == _EXIT_INTERRUPTED:
            return "The run was interrupted."
        if not exit_status or self.has_failed or self._has_errors:
            return ""
        if exit_status == _EXIT_TESTS_FAILED:
            return "Other tests of the run failed."
        return f"pytest exited with status {exit_status}."

    def _build_gate_headline(self, cell_counts: str, exit_note: str) -> Text:
        verdict_counts = Counter[str](comparison.verdict for _, comparison in self._cells)
        phrases = [
            f"{count} {label}" for verdict, label in _VERDICT_LABELS.items() if (count := verdict_counts[verdict])
        ]
        if self._failed_model_count:
            phrases.append(f"the pooled verdict fails for {format_count(self._failed_model_count, 'model')}")
        if self._failures:
            phrases.append(format_count(len(self._failures), "run-level failure"))
        if not self._is_gated:
            outcome = "Compared, not gated"
        elif verdict_counts["recorded"]:
            outcome = "Baseline partly recorded" if self.has_failed else "Baseline recorded"
        else:
            outcome = "Gate failed" if self.has_failed else "Gate passed"
        uncompared_count = sum(comparison.uncompared for _, comparison in self._cells)
        uncompared_note = (
            f"{format_count(uncompared_count, 'attempt')} not in the baseline." if uncompared_count else ""
        )
        text = _join_sentences(f"{outcome}: {', '.join(phrases)}.", cell_counts, uncompared_note, exit_note)
        if self.has_failed:
            return Text(text, "failure")
        if verdict_counts["cannot tell"] or uncompared_note or exit_note:
            return Text(text, "warning")
        return Text(text, "success" if self._is_gated else "")

    def _build_pooled_table(self, *, is_failure: bool) -> Iterator[Block]:
        table_rows = [
            (model, *_format_comparison(comparison, []))
            for model, comparison in self._pooled_verdicts.items()
            if comparison.is_failure == is_failure
        ]
        if table_rows:
            yield Heading("Pooled over each model's cells")
            yield Table(("model", *_COMPARISON_HEADER), table_rows, "llrrrrw")
            if is_failure and self._is_gated:
                yield Text("To accept this, add --modeleval-update-baseline to the run's command.")

    def _build_commands(self) -> Iterator[Block]:
        for row, comparison in sorted(self._failed_cells, key=_compute_accuracy_change)[:_MAX_COMMAND_COUNT]:
            if comparison.rerun_command and (comparison.verdict == "drift" or not comparison.fix_command):
                yield Command(f"To rerun {row.cell_id}:", comparison.rerun_command)
            elif comparison.fix_command:
                yield Command(f"To record {row.cell_id}:", comparison.fix_command)
        if len(self._failed_cells) > _MAX_COMMAND_COUNT:
            yield Text("For the other cells, use the same commands with their ids.", "muted")


def format_accuracy_change(comparison: Comparison) -> str:
    """Return the accuracy change of `comparison` in percentage points with its 95% interval, or "-" if it has none."""
    if comparison.old is None or comparison.new is None or comparison.interval is None:
        return "-"
    return format_in_points(comparison.new - comparison.old, *comparison.interval)


def describe_changes(comparison: Comparison) -> Iterator[str]:
    """Yield a phrase for each difference from the baseline that could affect the verdict of `comparison`."""
    yield from comparison.changes
    if comparison.uncompared:
        yield f"{format_count(comparison.uncompared, 'attempt')} not in the baseline, and therefore not compared"
    if comparison.vram:
        yield "resident VRAM: {} -> {} MiB".format(*comparison.vram)


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _is_notable(comparison: Comparison) -> bool:
    has_notes = bool(comparison.reason or comparison.recheck_count) or any(describe_changes(comparison))
    return has_notes or comparison.old != comparison.new


def _compute_accuracy_change(cell: _ComparedCell) -> float:
    _, comparison = cell
    return (comparison.new or 0) - (comparison.old or 0)


def _build_cell_table(cells: Sequence[_ComparedCell]) -> Table:
    """Return the table of `cells`, largest drop first."""
    table_rows = []
    for row, comparison in sorted(cells, key=_compute_accuracy_change):
        name = StyledValue(format_cell_name(row), link=get_anchor(row))
        flipped_ids = list(dict.fromkeys(attempt.id for attempt in list_flipped_attempts(row)))
        table_rows.append((row.model_tag, name, *_format_comparison(comparison, flipped_ids)))
    return Table(("model", "cell", *_COMPARISON_HEADER), table_rows, "lllrrrrw")


def _format_comparison(comparison: Comparison, flipped_ids: Sequence[str]) -> list[TableCell]:
    """Return the table cells of `comparison`, in the order of `_COMPARISON_HEADER`."""
    notes = [comparison.reason, *describe_changes(comparison)]
    if comparison.repeat_range:
        notes.append("repeats range from {:.3f} to {:.3f}".format(*comparison.repeat_range))
    if comparison.recheck_count:
        notes.append(f"{comparison.recheck_count} rechecked in isolation")
    if flipped_ids:
        short_ids = [sample_id[:_MAX_SAMPLE_ID_CHARACTERS] for sample_id in flipped_ids]
        notes.append(f"flipped: {format_truncated_list(short_ids, 3)}")
    return [
        StyledValue(comparison.verdict, _VERDICT_SEVERITIES.get(comparison.verdict, "")),
        format_number(comparison.n),
        format_number(comparison.old, 3),
        format_number(comparison.new, 3),
        format_accuracy_change(comparison),
        "; ".join(filter(None, notes)),
    ]
