"""The sections with the ranking tables and their charts."""

from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.ranking import ModelSummary, Ranking, compute_accuracy_difference, group_by
from pytest_modeleval.analysis.recommendation import format_difference, is_ready
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.report.blocks import (
    Block,
    Chart,
    Heading,
    Point,
    Section,
    StyledValue,
    Table,
    TableCell,
    Text,
    format_interval,
    format_number,
)
from pytest_modeleval.report.sections.samples import format_cell_name, get_anchor

_MEMORY_TASK = "memory_extraction"
_HEADER = ("model", "rank", "accuracy", "95%", "difference", "", "n", "ready")
_LEGEND = (
    "Overall is the mean over task modes, excluding calibration and benchmark suites. The difference from the first "
    "model is in points, with a 95% interval that is paired by sample unless marked *; tied means that the interval "
    "includes 0. Ready counts production-ready cells. A point in a chart shows its model's rank."
)
_MEMORY_TASK_LEGEND = (
    "Ranked by coverage. The hallucination rate counts every memory that the labels lack, including true ones, "
    "so it penalizes thorough models."
)
_SEPARATE_GROUP_WARNING = "Ranked separately, because the cells, samples, prompts or embedder differ:"


def build_sections(rankings: Sequence[Ranking], criteria: Criteria) -> Iterator[Section]:
    """Yield the first table of `rankings` for Markdown and the terminal, then all tables and charts for the page.

    `criteria` defines a production-ready cell.
    """
    blocks: list[Block] = [Text(_LEGEND, "muted")]
    for ranking in rankings:
        tables = [_build_table(group, criteria) for group in ranking.groups]
        if ranking is rankings[0]:
            yield Section(f"Ranking: {ranking.name}", tables[:1], in_markdown=True, in_terminal=True, in_page=False)
        blocks.append(Heading(ranking.name))
        if ranking.name == _MEMORY_TASK:
            blocks.append(Text(_MEMORY_TASK_LEGEND, "muted"))
        for group, table in zip(ranking.groups, tables, strict=True):
            if group is not ranking.groups[0]:
                blocks.append(Text(_SEPARATE_GROUP_WARNING, "warning"))
            blocks.append(table)
            if len({summary.sample_count for summary in group}) > 1:
                blocks.append(Text("These models answered different numbers of samples.", "warning"))
            blocks += _build_charts(group)
        if unmeasured_cells := [f"{row.model_tag} ({format_cell_name(row)})" for row in ranking.unmeasured]:
            blocks.append(Text(f"Failed or skipped: {format_truncated_list(unmeasured_cells, 8)}.", "warning"))
    yield Section("Rankings", blocks)


def _compute_rank(summary: ModelSummary, group: Sequence[ModelSummary]) -> int:
    return 1 + sum(other.accuracy > summary.accuracy for other in group)


def _build_table(group: Sequence[ModelSummary], criteria: Criteria) -> Table:
    has_hallucination_rate = all(row.task == _MEMORY_TASK for row in group[0].rows)
    table_rows = []
    for summary in group:
        anchor = get_anchor(summary.rows[0]) if len(summary.rows) == 1 else None
        ready_count = sum(is_ready(row, criteria) for row in summary.rows)
        table_row: list[TableCell] = [
            summary.model,
            str(_compute_rank(summary, group)),
            StyledValue(format_number(summary.accuracy, 3), link=anchor),
            format_interval(summary.low, summary.high),
            *_compare_with_best(summary, group[0]),
            str(summary.sample_count),
            StyledValue(f"{ready_count}/{len(summary.rows)}", "success" if ready_count == len(summary.rows) else ""),
        ]
        if has_hallucination_rate:
            rates = [row.typed_extras.mean_hallucination_rate for row in summary.rows]
            table_row.append(format_number(summary.compute_weighted_mean(rates), 2))
        table_rows.append(table_row)
    return Table((*_HEADER, "hallucination") if has_hallucination_rate else _HEADER, table_rows)


def _compare_with_best(summary: ModelSummary, best: ModelSummary) -> tuple[str, str]:
    """Return the table cells for the difference between `summary` and `best`, and for whether they are tied."""
    difference = None if summary is best else compute_accuracy_difference(best, summary)
    if difference is None:
        return "", ""
    marker = "" if difference.is_paired else "*"
    return format_difference(difference) + marker, "tied" if difference.is_tie else ""


def _build_charts(group: Sequence[ModelSummary]) -> Iterator[Chart]:
    """Yield a latency chart and a memory chart for each machine that measured at least two models of `group`."""
    for machine, summaries in group_by(group, lambda summary: summary.machine).items():
        if machine is None:
            continue
        has_vram = any(summary.compute_maximum("vram_resident_mb") for summary in summaries)
        column, memory_label = ("vram_resident_mb", "resident VRAM") if has_vram else ("ram_peak_mb", "peak RAM")
        costs_by_label = {
            "e2e p50 in ms": [summary.compute_mean("e2e_p50_ms") for summary in summaries],
            f"{memory_label} in MiB": [summary.compute_maximum(column) for summary in summaries],
        }
        for label, costs in costs_by_label.items():
            points = [
                Point(_compute_rank(summary, group), summary.model, cost, summary.accuracy)
                for summary, cost in zip(summaries, costs, strict=True)
                if cost
            ]
            if len(points) > 1:
                yield Chart(f"{label}, on {summaries[0].rows[0].host}", points)
