"""Rank models: decide which of them are comparable, and estimate the accuracy difference between two."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from pytest_modeleval.analysis import provenance
from pytest_modeleval.analysis.intervals import compute_weighted_mean_interval
from pytest_modeleval.analysis.significance import Pair, PairedSamples, build_cell_pairs, compute_difference_interval
from pytest_modeleval.core.results import Result, format_task_name

CALIBRATION = "calibration"
OVERALL = "overall"


class ModelSummary:
    """The measured cells of one model. All task modes have the same weight, and so do the languages of a mode."""

    def __init__(self, rows: Sequence[Result]) -> None:
        self.rows = rows
        self.model = rows[0].model_tag
        self.is_cloud = any(row.is_cloud for row in rows)
        self.has_several_digests = len({row.digest for row in rows if row.digest}) > 1
        cell_counts = Counter(map(_get_component_name, rows))
        self.cell_weights = [1 / len(cell_counts) / cell_counts[_get_component_name(row)] for row in rows]
        self.accuracy, self.low, self.high = compute_weighted_mean_interval(
            (_get_sample_set_name(row), weight, row.accuracy or 0, row.accuracy_low or 0, row.accuracy_high or 0)
            for row, weight in zip(rows, self.cell_weights, strict=True)
        )

    @cached_property
    def sample_count(self) -> int:
        """The number of independent samples. A sample in several languages or modes counts once."""
        sample_sets = group_by(self.rows, _get_sample_set_name).values()
        return sum(max(row.n_samples or 0 for row in rows) for rows in sample_sets)

    @cached_property
    def machine(self) -> str | None:
        """The machine that ran the cells, or None if there were several, whose speeds cannot be averaged."""
        machines = set(map(get_machine_name, self.rows))
        return machines.pop() if len(machines) == 1 else None

    def compute_mean(self, column: str) -> float | None:
        """Return the weighted mean of `column`, or None if a cell has no value for it."""
        return self.compute_weighted_mean([getattr(row, column) for row in self.rows])

    def compute_weighted_mean(self, values: Sequence[float | None]) -> float | None:
        """Return the weighted mean of `values`, which has one item for each cell, or None if an item is None."""
        known_values = [value for value in values if value is not None]
        return fmean(known_values, self.cell_weights) if len(known_values) == len(values) else None

    def compute_maximum(self, column: str) -> float | None:
        """Return the maximum of `column` over the cells that have a value for it."""
        return max(filter(None, (getattr(row, column) for row in self.rows)), default=None)

    def split_by_language(self) -> dict[str, ModelSummary]:
        """Return a summary of the cells of each language."""
        rows_by_language = group_by(self.rows, lambda row: row.language)
        return {language: ModelSummary(rows) for language, rows in rows_by_language.items()}


class AccuracyDifference(NamedTuple):
    """The accuracies of two models on their shared cells, and a 95% interval for the second minus the first."""

    first: float
    second: float
    low: float
    high: float
    sample_count: int
    is_paired: bool

    @property
    def change(self) -> float:
        """The second accuracy minus the first."""
        return self.second - self.first

    @property
    def is_tie(self) -> bool:
        """Whether the interval includes 0."""
        return self.low <= 0 <= self.high


@dataclass(frozen=True)
class Ranking:
    """The models of one scope, such as a task mode, in groups whose members are comparable."""

    name: str
    #: Each group is sorted by accuracy, best first. The first group has the most evidence and gives the recommendation.
    groups: list[list[ModelSummary]]
    unmeasured: list[Result]

    @property
    def summaries(self) -> list[ModelSummary]:
        """The members of all groups, in order."""
        return [*group for group in self.groups]


def build_rankings(rows: Sequence[Result], suite_groups: Iterable[tuple[str, Sequence[Result]]]) -> list[Ranking]:
    """Return the non-empty rankings of `rows`: overall, each of `suite_groups`, each task mode, then calibration.

    `suite_groups` has the name and rows of each ranking that a suite adds. The overall ranking omits all suites.
    """
    task_rows = [row for row in rows if row.task != CALIBRATION]
    calibration_rows = [row for row in rows if row.task == CALIBRATION]
    scopes = [
        (OVERALL, [row for row in task_rows if not row.typed_extras.suite]),
        *suite_groups,
        *group_by(task_rows + calibration_rows, format_task_name).items(),
    ]
    rankings = (_build_ranking(name, scope_rows) for name, scope_rows in scopes)
    return [ranking for ranking in rankings if ranking.groups]


def summarize_models(rows: Iterable[Result]) -> list[ModelSummary]:
    """Return a summary for each model that has a measured cell in `rows`."""
    measured_rows = (row for row in rows if row.accuracy is not None)
    return [ModelSummary(model_rows) for model_rows in group_by_model(measured_rows).values()]


def compute_accuracy_difference(first: ModelSummary, second: ModelSummary) -> AccuracyDifference | None:
    """Compare `first` and `second` on the cells that both ran. Return None if no such cell has comparable scores."""
    second_rows = {row.key[1:]: row for row in second.rows}
    row_pairs = [
        (row, other) for row in first.rows if (other := second_rows.get(row.key[1:])) and _are_comparable(row, other)
    ]
    if not row_pairs:
        return None
    first, second = (ModelSummary(rows) for rows in zip(*row_pairs, strict=True))
    if all(row.samples and other.samples for row, other in row_pairs):
        paired = PairedSamples(_build_sample_pairs(row_pairs, first.cell_weights))
        return AccuracyDifference(paired.old, paired.new, *paired.compute_interval(), paired.n, is_paired=True)
    low, high = compute_difference_interval(
        (first.accuracy, first.low, first.high), (second.accuracy, second.low, second.high)
    )
    sample_count = min(first.sample_count, second.sample_count)
    return AccuracyDifference(first.accuracy, second.accuracy, low, high, sample_count, is_paired=False)


def get_machine_name(row: Result) -> str:
    """Return the host of `row`, followed by its GPU if it has one."""
    host = row.host or "an unnamed host"
    return f"{host} ({row.gpu})" if row.gpu else host


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by the value of `key`, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def group_by_model(rows: Iterable[Result]) -> dict[str, list[Result]]:
    """Group `rows` by model tag, in order of first appearance."""
    return group_by(rows, lambda row: row.model_tag)


def _get_component_name(row: Result) -> str:
    """Return the equally weighted component that `row` belongs to. The modes of a suite's task form one component."""
    return row.task if row.typed_extras.suite else format_task_name(row)


def _get_sample_set_name(row: Result) -> str:
    """Return a name for the samples of `row`. The modes of a task share their samples, except in a suite."""
    return format_task_name(row) if row.typed_extras.suite else row.task


def _are_comparable(row: Result, other: Result) -> bool:
    if _get_evaluation_key(row) == _get_evaluation_key(other):
        return True
    shares_samples = not row.scores.keys().isdisjoint(other.scores)
    has_same_scorer = provenance.describe_scorer(row) == provenance.describe_scorer(other)
    return shares_samples and has_same_scorer and not provenance.has_different_prompts(row, other)


def _build_sample_pairs(row_pairs: Sequence[tuple[Result, Result]], weights: Sequence[float]) -> Iterator[Pair]:
    for (row, other), weight in zip(row_pairs, weights, strict=True):
        shared_scores = [(key, score, other.scores[key]) for key, score in row.scores.items() if key in other.scores]
        yield from build_cell_pairs(row, shared_scores, weight)


def _get_evaluation_key(row: Result) -> Hashable:
    """Return a key that is equal for cells with the same samples, prompts and scorer.

    Third-party rows record none of these, and are assumed to match each other.
    """
    extras = row.typed_extras
    scorer = provenance.describe_scorer(row).values()
    return row.key[1:], extras.foreign, extras.data_hash, extras.prompt_hash, extras.window, *scorer


def _get_group_key(summary: ModelSummary) -> Hashable:
    """Return a key that is equal for comparable models. A tag with several weights digests is comparable to none."""
    return summary.model if summary.has_several_digests else frozenset(map(_get_evaluation_key, summary.rows))


def _count_samples(group: Sequence[ModelSummary]) -> int:
    return sum(row.n_samples or 0 for summary in group for row in summary.rows)


def _build_ranking(name: str, rows: Sequence[Result]) -> Ranking:
    summaries = sorted(summarize_models(rows), key=lambda summary: (-summary.accuracy, summary.model))
    groups = list(group_by(summaries, _get_group_key).values())
    groups.sort(key=lambda group: (len(group) == 1, -_count_samples(group)))
    return Ranking(name, groups, [row for row in rows if row.accuracy is None])
