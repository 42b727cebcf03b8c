"""Render a summary as lines of plain text. rich aligns the tables by display width."""

from collections.abc import Iterator, Sequence
from io import StringIO

lazy from rich.console import Console
lazy from rich.table import Table as RichTable
lazy from rich.text import Text as RichText

from pytest_modeleval.core.formatting import format_single_line
from pytest_modeleval.report.blocks import Block, Command, Heading, Summary, Table, Text, get_cell_text

_MAX_ROW_COUNT = 100
# rich truncates cells to fit its console, which would hide digits. The terminal wraps a long line instead.
_UNLIMITED_WIDTH = 1 << 30


def render_terminal(summary: Summary) -> Iterator[str]:
    """Yield the terminal sections of `summary` in reverse order, so that the headline is last and stays visible."""
    for section in reversed(summary.sections):
        if section.in_terminal:
            yield f"-- {format_single_line(section.title)}"
            for block in section.blocks:
                yield from map(format_single_line, _render_block(block))
            yield ""
    yield format_single_line(summary.headline.text)


def _render_block(block: Block) -> Iterator[str]:
    match block:
        case Text(text) | Heading(text):
            yield text
        case Command(label, text):
            yield label
            yield f"  {text}"
        case Table():
            yield from _render_table(block)


def _render_table(table: Table) -> Iterator[str]:
    """Yield the lines of `table`. The cells of a wrapping column go below their row, which keeps the rows short."""
    alignments = table.column_alignments
    rows = [[get_cell_text(cell) for cell in row] for row in table.rows[:_MAX_ROW_COUNT]]
    header_line, *row_lines = _align_columns([table.header, *rows], alignments)
    yield header_line
    for line, row in zip(row_lines, rows, strict=True):
        yield line
        for text, alignment in zip(row, alignments, strict=True):
            if alignment == "w" and text:
                yield f"      {text}"
    if len(table.rows) > _MAX_ROW_COUNT:
        yield f"  and {len(table.rows) - _MAX_ROW_COUNT} more in the report"


def _align_columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Return one line for each of `rows`, with the columns whose letter in `alignments` is `l` or `r`."""
    indexes = [index for index, alignment in enumerate(alignments) if alignment != "w"]
    grid = RichTable(box=None, show_header=False, padding=(0, 0, 0, 2))
    for index in indexes:
        grid.add_column(justify="right" if alignments[index] == "r" else "left", no_wrap=True)
    for row in rows:
        # rich applies no markup, emoji or highlighting to a Text. It measures a tab before it expands it.
        grid.add_row(*(RichText(format_single_line(row[index]).replace("\t", " ")) for index in indexes))
    console = Console(file=StringIO(), width=_UNLIMITED_WIDTH, height=len(rows), color_system=None)
    return ["".join(segment.text for segment in line).rstrip() for line in console.render_lines(grid, pad=False)]
