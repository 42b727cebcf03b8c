"""The sections on open-set labeling, on instruct and reasoning models, and on local and cloud models."""

from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.ranking import CALIBRATION, ModelSummary, Ranking, compute_accuracy_difference
from pytest_modeleval.analysis.recommendation import format_difference
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.report.blocks import Block, Section, Table, Text, format_number

_OPEN_SET_TASK = "room_classification:open"
_MIN_VIABLE_SIMILARITY = 0.7
_REASONING_VARIANTS = ("reasoning", "thinking")
_PAIR_LEGEND = (
    "Each pair is compared on the cells and samples that both ran; the difference is in points, with a 95% interval."
)
_UNPAIRED_WARNING = (
    "*: a CSV has no samples, so each accuracy covers all samples that the model answered, which may differ."
)

type _ModelPair = tuple[Ranking, ModelSummary, ModelSummary]


def build_open_set_section(rankings: Sequence[Ranking]) -> Section:
    """Return which models in `rankings` are viable for open-set labeling."""
    summaries = [*ranking.summaries for ranking in rankings if ranking.name == _OPEN_SET_TASK]
    blocks: list[Block] = []
    if viable := [summary for summary in summaries if summary.accuracy >= _MIN_VIABLE_SIMILARITY]:
        names = format_truncated_list([_format_accuracy(summary) for summary in viable], 10)
        blocks.append(Text(f"Viable, with a similarity of at least {_MIN_VIABLE_SIMILARITY}: {names}.", "success"))
    elif summaries:
        best = _format_accuracy(max(summaries, key=lambda summary: summary.accuracy))
        text = f"Not viable: no model reaches a similarity of {_MIN_VIABLE_SIMILARITY}. The highest is {best}."
        blocks.append(Text(text))
    return Section("Open-set labeling", blocks)


def build_reasoning_section(rankings: Sequence[Ranking]) -> Section:
    """Compare each reasoning model in `rankings` with the most similar instruct model."""
    pairs = [*_pair_reasoning_models(ranking) for ranking in rankings]
    return _compare_models("Instruct and reasoning models", "instruct", "reasoning", pairs)


def build_cloud_section(rankings: Sequence[Ranking]) -> Section:
    """Compare the first local and the first cloud model of each of `rankings`: the best of the earliest group."""
    pairs = []
    for ranking in rankings:
        local_model = next((summary for summary in ranking.summaries if not summary.is_cloud), None)
        cloud_model = next((summary for summary in ranking.summaries if summary.is_cloud), None)
        if local_model and cloud_model:
            pairs.append((ranking, local_model, cloud_model))
    return _compare_models("Local and cloud models", "best local", "best cloud", pairs)


def _format_accuracy(summary: ModelSummary) -> str:
    return f"{summary.model} ({summary.accuracy:.3f}; 95% {summary.low:.2f} to {summary.high:.2f})"


def _pair_reasoning_models(ranking: Ranking) -> Iterator[_ModelPair]:
    """Pair each reasoning model with an instruct model: by weights, family, size, quantization and then accuracy."""
    instruct_models = [summary for summary in ranking.summaries if not _is_reasoning_model(summary)]
    if not instruct_models:
        return
    instruct_models.sort(key=lambda summary: -summary.accuracy)
    for reasoning_model in filter(_is_reasoning_model, ranking.summaries):
        closest = max(instruct_models, key=lambda summary: _compare_model_attributes(summary, reasoning_model))
        yield ranking, closest, reasoning_model


def _is_reasoning_model(summary: ModelSummary) -> bool:
    extras = summary.rows[0].typed_extras
    return bool(extras.settings.get("think")) or (extras.variant or "").lower() in _REASONING_VARIANTS


def _get_model_attributes(summary: ModelSummary) -> tuple[object, ...]:
    row = summary.rows[0]
    return row.digest, row.typed_extras.family, row.typed_extras.size_b, row.typed_extras.quantization


def _compare_model_attributes(first: ModelSummary, second: ModelSummary) -> list[bool]:
    """Return whether each attribute is known and equal in `first` and `second`, most significant attribute first."""
    attribute_pairs = zip(_get_model_attributes(first), _get_model_attributes(second), strict=True)
    return [value is not None and value == other_value for value, other_value in attribute_pairs]


def _compare_models(title: str, first_label: str, second_label: str, pairs: Sequence[_ModelPair]) -> Section:
    """Return a section with one table row for each of `pairs` that has comparable cells."""
    table_rows = []
    has_unpaired_rows = False
    for ranking, first, second in pairs:
        difference = None if ranking.name == CALIBRATION else compute_accuracy_difference(first, second)
        if difference is None:
            continue
        has_unpaired_rows |= not difference.is_paired
        unpaired_counts = f"{first.sample_count} / {second.sample_count}*"
        table_rows.append(
            [
                ranking.name,
                first.model,
                format_number(difference.first, 3),
                second.model,
                format_number(difference.second, 3),
                format_difference(difference),
                str(difference.sample_count) if difference.is_paired else unpaired_counts,
                _format_latencies(first, second),
            ]
        )
    header = ["task", first_label, "accuracy", second_label, "accuracy", "difference", "n", "e2e p50, ms"]
    blocks: list[Block] = [Text(_PAIR_LEGEND, "muted"), Table(header, table_rows, "llrlr")] if table_rows else []
    if has_unpaired_rows:
        blocks.append(Text(_UNPAIRED_WARNING, "warning"))
    return Section(title, blocks)


def _format_latencies(first: ModelSummary, second: ModelSummary) -> str:
    """Return the mean latencies of `first` and `second`, or "-" if their cells or their local machines differ."""
    has_same_cells = {row.key[1:] for row in first.rows} == {row.key[1:] for row in second.rows}
    has_comparable_machines = first.machine and (first.machine == second.machine or second.is_cloud)
    if not (has_same_cells and has_comparable_machines):
        return "-"
    return " / ".join(format_number(summary.compute_mean("e2e_p50_ms")) for summary in (first, second))
