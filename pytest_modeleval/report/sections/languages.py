"""The section with the heat maps of accuracy by model and language."""

from collections.abc import Sequence

from pytest_modeleval.analysis.ranking import OVERALL, ModelSummary, Ranking, group_by
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.core.results import Result, format_task_name
from pytest_modeleval.report.blocks import (
    Block,
    Collapsible,
    Section,
    StyledValue,
    Table,
    TableCell,
    Text,
    format_number,
)
from pytest_modeleval.report.sections.samples import get_anchor


def build_section(rankings: Sequence[Ranking]) -> Section:
    """Return a heat map for each of `rankings`. Only the first is expanded."""
    first_ranking, *other_rankings = rankings
    legend = f"Accuracy, {first_ranking.name}"
    if first_ranking.name == OVERALL:
        legend += ": the mean over task modes. Partial: the model lacks a task mode in that language"
    rows = _list_rows(first_ranking)
    rows_by_mode = group_by(rows, format_task_name)
    # A mode with one language would bias that language's mean relative to the others.
    monolingual_modes = [mode for mode, cells in rows_by_mode.items() if len({row.language for row in cells}) == 1]
    if 0 < len(monolingual_modes) < len(rows_by_mode):
        rows = [row for row in rows if format_task_name(row) not in monolingual_modes]
        legend += f". Excluded because they have only one language: {format_truncated_list(monolingual_modes)}"
    blocks: list[Block] = [Text(f"{legend}.", "muted"), _build_heat_map(rows)]
    blocks += [Collapsible(ranking.name, [_build_heat_map(_list_rows(ranking))]) for ranking in other_rankings]
    return Section("Languages", blocks)


def _list_rows(ranking: Ranking) -> list[Result]:
    return [*summary.rows for summary in ranking.summaries] + ranking.unmeasured


def _build_heat_map(rows: Sequence[Result]) -> Table:
    rows_by_language = group_by(rows, lambda row: row.language)
    modes_by_language = {language: set(map(format_task_name, cells)) for language, cells in rows_by_language.items()}
    grouped_rows = group_by(rows, lambda row: (row.model_tag, row.language))
    table_rows = []
    for model in dict.fromkeys(row.model_tag for row in rows):
        table_row: list[TableCell] = [model]
        for language, modes in modes_by_language.items():
            table_row.append(_build_heat_map_cell(grouped_rows.get((model, language), []), modes))
        table_rows.append(table_row)
    return Table(["model", *modes_by_language], table_rows)


def _build_heat_map_cell(rows: Sequence[Result], required_modes: set[str]) -> TableCell:
    """Return the mean accuracy of `rows`, one model's in one language, if all `required_modes` were measured."""
    if unmeasured_rows := [row for row in rows if row.accuracy is None]:
        return StyledValue("failed" if unmeasured_rows[0].status == "error" else "skipped", "failure")
    if set(map(format_task_name, rows)) != required_modes:
        return "partial" if rows else "-"
    accuracy = ModelSummary(rows).accuracy
    return StyledValue(format_number(accuracy, 3), heat=accuracy, link=get_anchor(rows[0]) if len(rows) == 1 else None)
