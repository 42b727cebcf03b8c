"""The sections that list every cell, and the errors and notes of the cells."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.ranking import group_by, group_by_model
from pytest_modeleval.analysis.recommendation import is_ready
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.formatting import format_count, format_truncated_list
from pytest_modeleval.core.results import Result, format_task_name
from pytest_modeleval.report.blocks import (
    Block,
    Collapsible,
    Heading,
    Section,
    StyledValue,
    Table,
    TableCell,
    Text,
    format_interval,
    format_number,
)
from pytest_modeleval.report.sections.samples import build_sample_blocks, format_cell_name, get_anchor, truncate_middle

# header: (column of `Result`, number of decimals)
_METRIC_COLUMNS = {
    "unusable": ("n_unusable", 0),
    "TTFT": ("ttft_p50_ms", 0),
    "TPS": ("tps_p50", 1),
    "e2e": ("e2e_p50_ms", 0),
    "e2e p95": ("e2e_p95_ms", 0),
    "VRAM": ("vram_resident_mb", 0),
    "peak": ("vram_peak_mb", 0),
    "RAM": ("ram_peak_mb", 0),
}
_HEADER = ("task", "lang", "n", "accuracy", "95%", *_METRIC_COLUMNS, "")
_LEGEND = Text(
    "TTFT, TPS and e2e are medians; times in ms. VRAM (resident, peak) and peak RAM in MiB. -: not measured.", "muted"
)
_LINK_NOTE = Text("An accuracy links to the cell's incorrect samples.", "muted")
_MAX_TERMINAL_CELL_COUNT = 100
_MAX_MESSAGE_CHARACTERS = 600


def build_cell_sections(rows: Sequence[Result], criteria: Criteria) -> Iterator[Section]:
    """Yield the tables of `rows` for the page and, if there are few, for the terminal. `criteria` marks ready cells."""
    sample_blocks = build_sample_blocks(rows)
    page_blocks: list[Block] = []
    terminal_blocks: list[Block] = []
    for model, model_rows in group_by_model(rows).items():
        table = Table(_HEADER, [_build_table_row(row, criteria) for row in model_rows], "llr")
        samples = [sample_blocks[row.key] for row in model_rows if row.key in sample_blocks]
        page_blocks.append(Collapsible(f"{model}: {format_count(len(model_rows), 'cell')}", [table, *samples]))
        if any(row.status != "skipped" for row in model_rows):  # a skipped model gets one note instead of a table
            terminal_blocks += [Heading(model), table]
    if page_blocks:
        yield Section("Cells", [_LEGEND, _LINK_NOTE, *page_blocks])
    if terminal_blocks and sum(row.status != "skipped" for row in rows) <= _MAX_TERMINAL_CELL_COUNT:
        yield Section("Cells", [*terminal_blocks, _LEGEND], in_terminal=True, in_page=False)


def build_error_sections(rows: Sequence[Result]) -> Iterator[Section]:
    """Yield the errors and notes of `rows`, each once per model.

    An error can quote a server, so the section for Markdown only names the cells.
    """
    affected_rows = defaultdict(list)
    for row in rows:
        messages = [f"{row.status}: {row.error}"] if row.error else row.typed_extras.notes
        for message in messages:
            first_line = truncate_middle(message.partition("\n")[0], _MAX_MESSAGE_CHARACTERS)
            affected_rows[row.model_tag, first_line].append(row)
    blocks = [
        Text(f"{model} ({_list_cells(cells, 2)}): {message}", "failure" if cells[0].status == "error" else "warning")
        for (model, message), cells in affected_rows.items()
    ]
    yield Section("Errors and notes", blocks, in_terminal=True)

    unmeasured = group_by((row for row in rows if row.accuracy is None), lambda row: (row.model_tag, row.status))
    if table_rows := [[model, status, _list_cells(cells, 3)] for (model, status), cells in unmeasured.items()]:
        table = Table(["model", "status", "cells"], table_rows, "l")
        yield Section("Not measured", [table], in_markdown=True, in_page=False)


def _build_table_row(row: Result, criteria: Criteria) -> list[TableCell]:
    if row.accuracy is None:
        accuracy = StyledValue(row.status, "failure")
    else:
        accuracy = StyledValue(format_number(row.accuracy, 3), link=get_anchor(row))
    label: TableCell = ""
    if row.status == "drift":
        label = StyledValue("drift", "failure")
    elif is_ready(row, criteria):
        label = StyledValue("ready", "success")
    metrics = (format_number(getattr(row, column), digits) for column, digits in _METRIC_COLUMNS.values())
    interval = format_interval(row.accuracy_low, row.accuracy_high)
    return [format_task_name(row), row.language, format_number(row.n_samples), accuracy, interval, *metrics, label]


def _list_cells(rows: Sequence[Result], limit: int) -> str:
    return format_truncated_list([format_cell_name(row) for row in rows], limit)
