"""The summary of a smoke run, which checks the setup and ranks no model."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.ranking import ModelSummary, group_by, group_by_model
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import Block, Section, Table, TableCell, Text, format_number

SMOKE_TIER = "smoke"
_TIMING_COLUMNS = {"TTFT ms": ("ttft_p50_ms", 0), "tokens/s": ("tps_p50", 1), "e2e ms": ("e2e_p50_ms", 0)}
_MEMORY_COLUMNS = {"RAM MiB": "ram_peak_mb", "VRAM MiB": "vram_resident_mb"}


def is_smoke_run(rows: Sequence[Result]) -> bool:
    """Return whether all `rows` are from smoke-tier candidates. A row whose cell never started records no tier."""
    started_rows = (row for row in rows if row.accuracy is not None or "tier" in row.typed_extras.model_fields_set)
    return {row.typed_extras.tier for row in started_rows} == {SMOKE_TIER}


def find_unusable_models(rows: Sequence[Result]) -> Iterator[str]:
    """Yield an error message for each model in `rows` whose measured cells have no usable reply."""
    measured_rows = (row for row in rows if row.accuracy is not None)
    for model, model_rows in group_by_model(measured_rows).items():
        outcomes = _count_outcomes(model_rows)
        if outcomes and not outcomes["ok"]:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
            yield f"{model} gave no usable reply ({counts}). Check its replies in the report, and its chat template."


def build_section(rows: Sequence[Result], errors: Sequence[str]) -> Section:
    """Return one table row for each model and server in `rows`, followed by `errors`."""
    measured_rows = [row for row in rows if row.accuracy is not None]
    memory_columns = {
        header: column for header, column in _MEMORY_COLUMNS.items() if any(getattr(row, column) for row in rows)
    }
    blocks: list[Block] = []
    for device, device_rows in group_by(measured_rows, _describe_device).items():
        table_rows = []
        for (model, server), cells in group_by(device_rows, lambda row: (row.model_tag, _describe_server(row))).items():
            summary, outcomes = ModelSummary(cells), _count_outcomes(cells)
            table_row: list[TableCell] = [model, server, str(len(cells)), f"{outcomes['ok']}/{outcomes.total()}"]
            table_row += [
                format_number(summary.compute_mean(column), digits) for column, digits in _TIMING_COLUMNS.values()
            ]
            table_rows.append(
                table_row + [format_number(summary.compute_maximum(column)) for column in memory_columns.values()]
            )
        header = ["model", "server", "cells", "usable", *_TIMING_COLUMNS, *memory_columns]
        legend = f"On {device}. Each timing is the mean of the cells' medians."
        blocks += [Table(header, table_rows, "llr"), Text(legend, "muted")]
    return Section(
        "Smoke test", [*blocks, *(Text(error, "failure") for error in errors)], in_markdown=True, in_terminal=True
    )


def build_headline(rows: Sequence[Result], details: str, *, has_failed: bool) -> Text:
    """Return the outcome of an ungated smoke run, then `details`. `has_failed` covers failures outside of `rows`."""
    statuses = {row.status for row in rows}
    if has_failed or "error" in statuses:
        return Text(f"Smoke test failed: {details}", "failure")
    if "skipped" in statuses:
        return Text(f"Smoke test incomplete: {details}", "warning")
    return Text(f"Smoke test passed: {details} It checks the setup and ranks no model.", "success")


def _count_outcomes(rows: Sequence[Result]) -> Counter[str]:
    return sum((Counter(row.typed_extras.outcomes) for row in rows), Counter[str]())


def _describe_device(row: Result) -> str:
    return row.gpu or row.typed_extras.accelerator or row.host or "an unknown device"


def _describe_server(row: Result) -> str:
    return " ".join(filter(None, (row.backend, row.server_version)))
