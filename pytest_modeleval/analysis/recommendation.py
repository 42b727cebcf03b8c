"""Recommend a model: the smallest one whose accuracy is shown to be within a margin of the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_modeleval.analysis.comparison import MARGIN
from pytest_modeleval.analysis.ranking import AccuracyDifference, ModelSummary, compute_accuracy_difference
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.formatting import format_in_points, format_truncated_list
from pytest_modeleval.core.model_names import parse_quantization_bits
from pytest_modeleval.core.results import Result

_MIN_SAMPLE_COUNT = 20
_TOO_FEW_SAMPLES = "too few samples"
_MARGIN_TEXT = f"{MARGIN * 100:.0f} points"

#: Returns whether the model that produced the given results may be recommended.
type EligibilityCheck = Callable[[Sequence[Result]], bool]


@dataclass(frozen=True)
class Recommendation:
    """The recommended model, or None, and the reason."""

    summary: ModelSummary | None
    reason: str
    #: More samples could show that a smaller model is sufficient.
    is_provisional: bool = False


def is_ready(row: Result, criteria: Criteria) -> bool:
    """Return whether `row` meets the accuracy and latency that `criteria` sets for a production-ready cell."""
    if row.accuracy is None or row.e2e_p50_ms is None:
        return False
    return row.accuracy >= criteria.ready_accuracy and row.e2e_p50_ms <= criteria.ready_latency


def recommend_model(group: Sequence[ModelSummary], criteria: Criteria, is_eligible: EligibilityCheck) -> Recommendation:
    """Recommend a model from `group`, which holds comparable models, best first, within the limits of `criteria`.

    A cloud model, or one that `is_eligible` rejects, is neither recommended nor used as the reference.
    """
    eligible = [summary for summary in group if is_eligible(summary.rows)]
    candidates = [summary for summary in eligible if not summary.is_cloud]
    kind = "local" if len(eligible) == len(group) else "eligible"
    if not candidates:
        return Recommendation(None, f"no {kind} model ran")
    best, *others = candidates
    if best.sample_count < _MIN_SAMPLE_COUNT:
        return Recommendation(None, f"{_TOO_FEW_SAMPLES}: {best.sample_count}")
    if not others:
        return Recommendation(None, f"no other {kind} model ran the same samples")
    within_limits = [summary for summary in candidates if not any(find_violations(summary, criteria))]
    best_violation = next(find_violations(best, criteria), None)
    if not within_limits:
        return Recommendation(None, f"no model is within the limits: {best.model} {best_violation}")

    differences = {other: difference for other in others if (difference := compute_accuracy_difference(best, other))}
    undecided = [other for other, difference in differences.items() if difference.low < -MARGIN <= difference.high]
    within_margin = [other for other, difference in differences.items() if difference.low >= -MARGIN]
    get_size = _make_size_key(candidates)
    if best in within_limits:
        # A lead can be sampling noise, so the smallest model is not recommended while another may be much better.
        possibly_better = [other.model for other, difference in differences.items() if difference.high > MARGIN]
        if possibly_better and all(get_size(best) <= get_size(other) for other in (*within_margin, *undecided)):
            names = format_truncated_list(possibly_better, 2)
            reason = f"{_TOO_FEW_SAMPLES}: {best.model} leads, but {names} may be over {_MARGIN_TEXT} better"
            return Recommendation(None, reason)
        within_margin.insert(0, best)

    chosen = min((summary for summary in within_margin if summary in within_limits), key=get_size, default=None)
    undecided = [summary for summary in undecided if summary in within_limits]
    if chosen is None:
        cause = _TOO_FEW_SAMPLES if undecided else f"none is within {_MARGIN_TEXT}"
        closest = within_limits[0]
        alternative = f"the best within the limits is {closest.model}, at {format_difference(differences[closest])}"
        return Recommendation(None, f"{cause}: {best.model} {best_violation}; {alternative}")

    smaller_models = [summary.model for summary in undecided if get_size(summary) < get_size(chosen)]
    reference = "the best" if best is group[0] else f"the best {kind} model"
    if not get_size(chosen):
        position = reference if chosen is best else f"within {_MARGIN_TEXT} of {reference}"
        reason = f"{position}; not every model has a known size"
    elif chosen is not best:
        reason = f"the smallest within {_MARGIN_TEXT} of {reference}: {format_difference(differences[chosen])}"
    elif smaller_models:
        reason = reference
    else:
        qualifier = "" if within_limits == candidates else " within the limits"
        reason = f"{reference}; no smaller model{qualifier} is within {_MARGIN_TEXT}"
    if smaller_models:
        reason += f"; {_TOO_FEW_SAMPLES} to decide whether {format_truncated_list(smaller_models, 2)} would be enough"
    return Recommendation(chosen, reason, is_provisional=bool(smaller_models))


def format_difference(difference: AccuracyDifference) -> str:
    """Return `difference` in percentage points, with its interval."""
    return format_in_points(difference.change, difference.low, difference.high)


def find_violations(summary: ModelSummary, criteria: Criteria) -> Iterator[str]:
    """Describe each limit of `criteria` that `summary` violates. A limit on an unmeasured metric is violated."""
    if criteria.max_memory:
        memory_mb = _compute_required_memory_mb(summary)
        if not memory_mb:
            yield "has no memory measurement"
        elif memory_mb > criteria.max_memory:
            yield f"needs {memory_mb} MiB"
    if criteria.max_latency:
        is_fully_timed = bool(summary.compute_mean("e2e_p50_ms"))
        latency_ms = summary.compute_maximum("e2e_p50_ms") if is_fully_timed else None
        if not latency_ms:
            yield "has no latency measurement"
        elif latency_ms > criteria.max_latency:
            yield f"takes {latency_ms:.0f} ms"
    if criteria.min_language:
        accuracy, language = min((part.accuracy, language) for language, part in summary.split_by_language().items())
        if accuracy < criteria.min_language:
            yield f"scores {accuracy:.3f} in {language}"


def _compute_required_memory_mb(summary: ModelSummary) -> float | None:
    vram_mb = max(summary.compute_maximum("vram_peak_mb") or 0, summary.compute_maximum("vram_resident_mb") or 0)
    if not vram_mb:
        return summary.compute_maximum("ram_peak_mb")
    # A model that is partly offloaded to the CPU uses less VRAM than the size of its weights.
    return max(vram_mb, summary.rows[0].typed_extras.weights_mb or 0)


def _compute_declared_size(summary: ModelSummary) -> float | None:
    """Return the parameter count in billions times the bits per weight, both from candidates.yaml."""
    extras = summary.rows[0].typed_extras
    bit_count = parse_quantization_bits(extras.quantization or "")
    return extras.size_b * bit_count if bit_count and extras.size_b else None


_SIZE_MEASURES: tuple[Callable[[ModelSummary], float | None], ...] = (
    lambda summary: summary.rows[0].typed_extras.weights_mb,
    _compute_declared_size,
    lambda summary: summary.compute_maximum("vram_resident_mb"),
    lambda summary: summary.rows[0].typed_extras.size_b,
    lambda summary: summary.rows[0].typed_extras.expected_vram_mb,
)


def _make_size_key(summaries: Sequence[ModelSummary]) -> Callable[[ModelSummary], list[float]]:
    """Return a sort key that uses the first size measure that all `summaries` have. Later measures break ties."""
    shared_measures = [measure for measure in _SIZE_MEASURES if all(map(measure, summaries))]
    return lambda summary: [measure(summary) or 0 for measure in shared_measures]
