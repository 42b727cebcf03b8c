"""The sections on speed, memory and hosts."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Any

from pytest_modeleval.analysis.provenance import is_third_party_result
from pytest_modeleval.analysis.ranking import (
    OVERALL,
    ModelSummary,
    Ranking,
    get_machine_name,
    group_by,
    summarize_models,
)
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import Block, Collapsible, Heading, Record, Section, Table, Text, format_number
from pytest_modeleval.storage.run_directory import RunMetadata

# header: (column of `Result`, number of decimals)
_SPEED_COLUMNS = {
    "e2e p50": ("e2e_p50_ms", 0),
    "e2e p95": ("e2e_p95_ms", 0),
    "TTFT p50": ("ttft_p50_ms", 0),
    "TTFT p95": ("ttft_p95_ms", 0),
    "TPS p50": ("tps_p50", 1),
}
_MEMORY_COLUMNS = {"resident VRAM": "vram_resident_mb", "peak VRAM": "vram_peak_mb", "peak RAM": "ram_peak_mb"}
_MEMORY_HEADER = ("model", "expected", *_MEMORY_COLUMNS, "weights", "resident/expected")
_SPEED_LEGEND = (
    "Fastest first, within one host and among models that ran the same cells. Times are in ms, as means over cells."
)
_MEMORY_LEGEND = "The maximum over each model's cells, in MiB. Expected is the candidate's expected_vram_mb."
_THIRD_PARTY_VRAM_WARNING = "Another harness's peak VRAM may be that of the entire GPU, including other programs."


def build_speed_section(rankings: Sequence[Ranking]) -> Section:
    """Return the timing tables of `rankings`. Only those of the first ranking are expanded."""
    first_ranking, *other_rankings = rankings
    blocks: list[Block] = [Text(_SPEED_LEGEND, "muted")]
    if first_ranking.name != OVERALL:
        blocks.append(Heading(first_ranking.name))
    blocks += _build_speed_tables(first_ranking)
    blocks += [Collapsible(ranking.name, list(_build_speed_tables(ranking))) for ranking in other_rankings]
    return Section("Speed", blocks)


def build_memory_section(rows: Sequence[Result]) -> Section:
    """Return the memory use of the local models in `rows`, in one table for each machine, smallest first."""
    local_rows = [row for row in rows if row.accuracy is not None and not row.is_cloud]
    blocks: list[Block] = [Text(_MEMORY_LEGEND, "muted")] if local_rows else []
    for machine, machine_rows in group_by(local_rows, get_machine_name).items():
        summaries = summarize_models(machine_rows)
        summaries.sort(key=lambda summary: [peak or 0 for peak in _compute_memory_peaks(summary)])
        blocks += [Text(f"On {machine}:"), Table(_MEMORY_HEADER, [_build_memory_row(summary) for summary in summaries])]
    if any(map(is_third_party_result, local_rows)):
        blocks.append(Text(_THIRD_PARTY_VRAM_WARNING, "warning"))
    return Section("Memory", blocks)


def build_host_section(rows: Sequence[Result], runs: Sequence[RunMetadata]) -> Section:
    """Return the servers that produced `rows`, and the hosts on which `runs` ran pytest."""
    rows_by_server = group_by((row for row in rows if row.accuracy is not None), _describe_server)
    table_rows = [
        [*server, str(len(server_rows)), max(row.run_date for row in server_rows) or "-"]
        for server, server_rows in rows_by_server.items()
    ]
    blocks: list[Block] = []
    if table_rows:
        blocks.append(Table(["host", "accelerator", "server", "cells", "last run"], table_rows, "lllrl"))
    hosts_by_name = {str(host.get("name")): host for run in runs for host in (run.host, *run.other_hosts)}
    blocks += map(_build_host_record, hosts_by_name.values())
    return Section("Host", blocks)


def _build_speed_tables(ranking: Ranking) -> Iterator[Block]:
    for group in ranking.groups:
        qualifier = "" if group is ranking.groups[0] else ", on other cells or samples"
        for machine, summaries in group_by(group, lambda summary: summary.machine).items():
            if machine is None:
                names = ", ".join(summary.model for summary in summaries)
                yield Text(f"Not ranked, because their cells ran on several hosts: {names}.", "warning")
                continue
            summaries.sort(key=lambda summary: summary.compute_mean("e2e_p50_ms") or inf)
            yield Text(f"On {machine}{qualifier}:")
            yield Table(["model", *_SPEED_COLUMNS], [_build_speed_row(summary) for summary in summaries])


def _build_speed_row(summary: ModelSummary) -> list[str]:
    timings = (format_number(summary.compute_mean(column), digits) for column, digits in _SPEED_COLUMNS.values())
    return [summary.model, *timings]


def _compute_memory_peaks(summary: ModelSummary) -> list[float | None]:
    return [summary.compute_maximum(column) for column in _MEMORY_COLUMNS.values()]


def _build_memory_row(summary: ModelSummary) -> list[str]:
    extras = summary.rows[0].typed_extras
    expected_mb, resident_mb = extras.expected_vram_mb, summary.compute_maximum("vram_resident_mb")
    sizes_mb = [expected_mb, *_compute_memory_peaks(summary), extras.weights_mb]
    ratio = f"{resident_mb / expected_mb:.2f}x" if resident_mb and expected_mb else "-"
    return [summary.model, *map(format_number, sizes_mb), ratio]


def _describe_server(row: Result) -> tuple[str, str, str]:
    """Return the host, the accelerator and the server program of `row`."""
    program = " ".join(filter(None, (row.backend, row.server_version))) or row.ollama_version
    return row.host or "-", row.gpu or row.typed_extras.accelerator or "-", program or "-"


def _build_host_record(host: Mapping[str, Any]) -> Record:
    fields = {key: value for key, value in host.items() if key not in ("name", "server_versions")}
    gpus = [f"{gpu['name']} ({gpu['memory_mb']} MiB)" for gpu in host.get("gpus", ())]
    fields["gpus"] = ", ".join(gpus) or "none detected"
    return Record(f"pytest ran on {host.get('name')}", [(key, str(value)) for key, value in fields.items() if value])
