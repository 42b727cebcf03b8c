"""Compare results with their baseline: one verdict for each cell, and a pooled verdict for each model."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pytest_modeleval.analysis import provenance
from pytest_modeleval.analysis.significance import Pair, PairedSamples, UnpairedMeans, build_cell_pairs
from pytest_modeleval.config.settings import GateKind
from pytest_modeleval.core.formatting import format_count, format_truncated_list
from pytest_modeleval.core.redaction import redact_result
from pytest_modeleval.core.results import Attempt, Result

#: The probability of a false alarm among all cells of a run, and separately among all of its pooled verdicts.
FALSE_ALARM_RATE = 0.025
#: The smallest accuracy drop that matters. A test that cannot detect it does not give the verdict `held`.
MARGIN = 0.05
_ROUNDING_TOLERANCE = 1e-9
_VRAM_NOISE_FRACTION = 0.02

type Verdict = Literal["held", "drift", "cannot tell", "unchecked", "recorded", "not gated"]
type Evidence = PairedSamples | UnpairedMeans


@dataclass(frozen=True)
class GateRule:
    """The kind of gate, and the accuracy change that it tolerates."""

    gate: GateKind
    tolerance: float
    #: The number of verdicts that share `FALSE_ALARM_RATE`.
    test_count: int = 1


class Comparison(BaseModel):
    """A verdict and its evidence, stored under `gate` in `extras_json`. An alias is a field's stored name.

    The statistics cover only the samples that both the baseline and the new result have.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    verdict: Verdict
    reason: str = ""
    gate: GateKind = "drop"
    tolerance: float = 0
    #: Whether a significance test decided the verdict, and not the tolerance alone.
    by_test: bool = False
    paired: bool = True
    n: int | None = None
    old: float | None = None
    new: float | None = None
    interval: tuple[float, float] | None = None
    #: The minimum accuracy drop that the significance test could detect.
    smallest_drop: float | None = None
    #: The lowest and highest accuracy of a single repeat.
    repeat_range: tuple[float, float] | None = None
    changes: tuple[str, ...] = ()
    #: The old and new resident VRAM in MiB, if they differ.
    vram: tuple[int, int] | None = None
    #: The number of attempts that were requested again in isolation.
    recheck_count: int = Field(default=0, alias="asked_again")
    #: The number of attempts that the baseline lacks: new samples, or additional repeats.
    uncompared: int = 0
    #: The sample count and repeat count needed to record the cell, if this run had fewer.
    required_extent: tuple[int, int] | None = Field(default=None, alias="whole")
    rerun_command: str | None = Field(default=None, alias="rerun")
    #: The command that records the cell as the new baseline.
    fix_command: str | None = Field(default=None, alias="mend")

    @classmethod
    def from_result(cls, row: Result) -> Comparison | None:
        """Return the comparison that is stored in `row`, or None if the row was not compared."""
        fields = row.typed_extras.gate
        return None if fields is None else cls.model_validate(fields)

    @property
    def is_failure(self) -> bool:
        """Whether the verdict fails the gate."""
        return self.verdict in ("drift", "unchecked")

    def __replace__(self, **changes: Any) -> Self:
        """Support `copy.replace`. Unlike pydantic's method, reject a name that is not a field, such as an alias."""
        if unknown_names := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"Comparison has no field {', '.join(sorted(unknown_names))}")
        return self.model_copy(update=changes)

    def attach_to_result(self, row: Result) -> Result:
        """Return `row` with this comparison in its extras and, if it was measured, the matching status."""
        row = row.with_extras(gate=self.model_dump(exclude_defaults=True))
        if row.accuracy is None:
            return row
        return replace(row, status="drift" if self.verdict == "drift" else "ok")


def compare_result(
    old: Result | None, new: Result, rule: GateRule, dataset: Mapping[str, str] | None = None
) -> tuple[Result, Comparison]:
    """Compare `new` with the baseline `old` under `rule`.

    Return `new` with the baseline's replies and scores attached to its attempts, and the comparison.
    `dataset` maps the id of every sample, selected or not, to its hash. Without it, deleted samples are not detected.
    """
    if new.typed_extras.gate is not None:  # remove the baseline of an earlier comparison
        new = _attach_baseline((), new)
    if new.accuracy is None:
        return new, make_unmeasured_comparison(new)
    if old and new.is_private:  # the baseline may predate the task's `private` flag
        old = redact_result(old)
    if old is None or old.accuracy is None:
        return new, Comparison(verdict="unchecked", reason="the cell is not in the baseline")
    means = UnpairedMeans(old.accuracy, new.accuracy, old.n_samples or 1, new.n_samples or 1)
    vram_change = get_vram_change(old, new)
    if provenance.is_third_party_result(old) or provenance.is_third_party_result(new):
        statistics = _compute_statistics(means)
        return new, Comparison(verdict="not gated", reason="different prompts", vram=vram_change, **statistics)
    if scorer_changes := provenance.list_scorer_changes(old, new):
        reason = "the scores are from another scorer, embedder or judge, and are not comparable"
        return new, Comparison(verdict="unchecked", reason=reason, changes=tuple(scorer_changes))

    evidence: Evidence | None = None
    unchecked_reason = None
    if old.samples and new.samples:
        new = _attach_baseline(old.samples, new)
        unchecked_reason = _describe_stale_samples(old, new, dataset)
        if pairs := _build_pairs(new):
            evidence = PairedSamples(pairs)
        elif not unchecked_reason:
            unchecked_reason = "none of these samples is in the baseline"
    elif provenance.has_same_data(old, new):
        evidence = means
    else:
        unchecked_reason = "no data hash matches, and a CSV has no samples for a paired comparison"

    changes = provenance.find_changes(old, new)
    is_repeatable = provenance.is_repeatable(old) and provenance.is_repeatable(new)
    by_test = rule.gate == "significant" or not is_repeatable or _differs_only_in_rounding(old, new, changes, rule)
    comparison = decide_verdict(evidence, rule, by_test=by_test) if evidence else Comparison(verdict="unchecked")
    if unchecked_reason:
        comparison = copy.replace(comparison, verdict="unchecked", reason=unchecked_reason)
    provenance_changes = [f"{name}: {change}" for name, change in changes.items()]
    return new, copy.replace(
        comparison,
        changes=(*provenance_changes, *_describe_sample_changes(old, new)),
        uncompared=sum(attempt.baseline_score is None for attempt in new.samples) if old.samples else 0,
        vram=vram_change,
        repeat_range=None if is_repeatable else _compute_repeat_range(new),
    )


def make_unmeasured_comparison(row: Result) -> Comparison:
    """Return the `unchecked` comparison of `row`, which has no accuracy."""
    reason = "the cell was skipped" if row.status == "skipped" else "the cell failed"
    return Comparison(verdict="unchecked", reason=reason)


def decide_verdict(evidence: Evidence, rule: GateRule, *, by_test: bool) -> Comparison:
    """Return the verdict on `evidence` under `rule`.

    A drift is a change beyond the tolerance. With `by_test`, which is for replies that are not reproducible, the
    change must also be statistically significant.
    """
    change = evidence.new - evidence.old
    is_two_sided = rule.gate == "drift"
    tolerance = 0 if rule.gate == "significant" else rule.tolerance
    gated_change = abs(change) if is_two_sided else -change
    exceeds_tolerance = gated_change > tolerance + _ROUNDING_TOLERANCE
    change_text = f"accuracy {'fell' if change < 0 else 'rose'} by {_format_points(abs(change))}"
    fields = {**_compute_statistics(evidence), "gate": rule.gate, "tolerance": rule.tolerance, "by_test": by_test}
    if not by_test:
        if exceeds_tolerance:
            reason = f"{change_text}; the tolerance is {_format_points(tolerance)}"
            return Comparison(verdict="drift", reason=reason, **fields)
        return Comparison(verdict="held", **fields)

    alpha = FALSE_ALARM_RATE / rule.test_count / (2 if is_two_sided else 1)
    if exceeds_tolerance and evidence.is_significant(alpha):
        return Comparison(verdict="drift", reason=f"{change_text}, which is statistically significant", **fields)
    detectable_drop = evidence.compute_minimum_detectable_drop(alpha)
    if detectable_drop is None:
        return Comparison(verdict="cannot tell", reason="no drop is detectable: too few samples were correct", **fields)
    detectable_drop = max(detectable_drop, tolerance)
    is_conclusive = detectable_drop <= max(MARGIN, tolerance) + _ROUNDING_TOLERANCE
    return Comparison(
        verdict="held" if is_conclusive else "cannot tell",
        reason=f"the minimum detectable drop is {_format_points(detectable_drop)}",
        smallest_drop=detectable_drop,
        **fields,
    )


def compute_pooled_verdicts(rows: Sequence[Result]) -> dict[str, Comparison]:
    """Return a verdict on the mean accuracy of each model that has several compared cells in `rows`."""
    comparisons: dict[str, list[Comparison]] = defaultdict(list)
    pairs: dict[str, list[Pair]] = defaultdict(list)
    for row in rows:
        comparison = Comparison.from_result(row)
        if comparison and comparison.verdict in ("held", "drift", "cannot tell") and (cell_pairs := _build_pairs(row)):
            comparisons[row.model_tag].append(comparison)
            pairs[row.model_tag] += cell_pairs
    pooled_models = [model for model in comparisons if len(comparisons[model]) > 1]
    verdicts = {}
    for model in pooled_models:
        first_comparison = comparisons[model][0]
        rule = GateRule(first_comparison.gate, first_comparison.tolerance, len(pooled_models))
        by_test = any(comparison.by_test for comparison in comparisons[model])
        verdicts[model] = decide_verdict(PairedSamples(pairs[model]), rule, by_test=by_test)
    return verdicts


def get_vram_change(old: Result, new: Result) -> tuple[int, int] | None:
    """Return the resident VRAM of `old` and `new` in MiB, or None unless it differs by more than measurement noise."""
    old_mb, new_mb = old.vram_resident_mb, new.vram_resident_mb
    if old_mb and new_mb and abs(new_mb - old_mb) > _VRAM_NOISE_FRACTION * old_mb:
        return old_mb, new_mb
    return None


def _differs_only_in_rounding(old: Result, new: Result, change_names: Collection[str], rule: GateRule) -> bool:
    """Return whether `old` and `new` have the same model and settings, but were computed so that replies can differ."""
    # The plugin chooses the server's build, so every gate tolerates it; the accelerator is the user's choice.
    tolerated = {provenance.SERVER_BUILD, provenance.ACCELERATOR} if rule.gate == "drop" else {provenance.SERVER_BUILD}
    is_unrepeatable = bool(change_names) or provenance.has_unordered_replies(old)
    return is_unrepeatable and tolerated.issuperset(change_names) and provenance.has_same_weights(old, new)


def _compute_repeat_range(row: Result) -> tuple[float, float] | None:
    scores_by_repeat = defaultdict(list)
    for attempt in row.samples:
        scores_by_repeat[attempt.repeat].append(attempt.score or 0.0)
    means = [fmean(scores) for scores in scores_by_repeat.values()]
    return (min(means), max(means)) if len(means) > 1 else None


def _format_points(fraction: float) -> str:
    return f"{fraction * 100:.2f}".removesuffix("0") + " points"


def _compute_statistics(evidence: Evidence) -> dict[str, Any]:
    """Return the fields of `Comparison` that describe `evidence`."""
    return {
        "n": evidence.n,
        "old": round(evidence.old, 6),
        "new": round(evidence.new, 6) + 0.0,  # turns -0.0 into 0.0
        "interval": tuple(round(bound, 6) for bound in evidence.compute_interval()),
        "paired": isinstance(evidence, PairedSamples),
    }


def _attach_baseline(old_attempts: Sequence[Attempt], new: Result) -> Result:
    """Return `new` with each attempt paired with the one in `old_attempts` that has the same sample and repeat.

    Repeats are paired one to one, because comparing a mean of five replies with a single reply would skew the test.
    """
    recorded = {attempt.key: attempt for attempt in old_attempts}
    return replace(new, samples=tuple(attempt.attach_baseline(recorded.get(attempt.key)) for attempt in new.samples))


def _build_pairs(row: Result) -> list[Pair]:
    """Return a pair for each sample of `row` that has a baseline score, averaged over its repeats."""
    old_scores, new_scores = defaultdict(list), defaultdict(list)
    for attempt in row.samples:
        if attempt.baseline_score is not None:
            sample = attempt.id, attempt.hash
            old_scores[sample].append(attempt.baseline_score)
            new_scores[sample].append(attempt.score or 0.0)
    means = [(sample, fmean(old_scores[sample]), fmean(new_scores[sample])) for sample in old_scores]
    return build_cell_pairs(row, means)


def _describe_stale_samples(old: Result, new: Result, dataset: Mapping[str, str] | None) -> str | None:
    """Describe the samples of `old` that were changed or deleted since, or return None if there are none."""
    recorded_hashes = {attempt.id: attempt.hash for attempt in old.samples}
    if dataset is None:
        dataset = recorded_hashes | {attempt.id: attempt.hash for attempt in new.samples}
    changed_ids = [
        sample_id for sample_id, digest in recorded_hashes.items() if dataset.get(sample_id, digest) != digest
    ]
    deleted_ids = [sample_id for sample_id in recorded_hashes if sample_id not in dataset]
    descriptions = []
    for action, sample_ids in (("changed", changed_ids), ("deleted", deleted_ids)):
        if sample_ids:
            subject = format_count(len(sample_ids), "recorded sample")
            verb = "was" if len(sample_ids) == 1 else "were"
            descriptions.append(f"{subject} {verb} {action} ({format_truncated_list(sample_ids)})")
    return " and ".join(descriptions) or None


def _describe_sample_changes(old: Result, new: Result) -> Iterator[str]:
    """Describe the samples that `new` adds to `old`, and the unchanged replies whose score changed."""
    if old.samples and (added_samples := new.scores.keys() - old.scores.keys()):
        yield f"data: {format_count(len(added_samples), 'sample')} added"
        if provenance.is_repeatable(old) and not all(attempt.isolated for attempt in old.samples):
            yield "the baseline's replies were not isolated, and can depend on the samples before them"
    rescored_count = sum(
        attempt.outcome == "ok" and attempt.reply == attempt.baseline_reply and attempt.change != 0
        for attempt in new.samples
    )
    if rescored_count:
        yield f"scoring: the same reply has another score in {format_count(rescored_count, 'attempt')}"
