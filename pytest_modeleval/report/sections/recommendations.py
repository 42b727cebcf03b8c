"""The section that names the best and the recommended model of each ranking."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.ranking import CALIBRATION, Ranking, group_by_model
from pytest_modeleval.analysis.recommendation import EligibilityCheck, is_ready, recommend_model
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.formatting import format_count, format_truncated_list
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import Block, Section, StyledValue, Table, TableCell, Text, format_number
from pytest_modeleval.report.sections.samples import format_cell_name

_HEADER = ("task", "best", "accuracy", "recommended", "accuracy", "reason")
_MIN_CALIBRATION_ACCURACY = 0.6
# Wilson's interval is too narrow for fewer: a model at 0.6 fails 3 of 3 samples in 6% of runs.
_MIN_CALIBRATION_SAMPLE_COUNT = 5
_SAMPLE_COUNT_WARNING = (
    "These models answered different numbers of samples, so their scores are only roughly comparable."
)


def build_section(
    rankings: Sequence[Ranking], rows: Sequence[Result], criteria: Criteria, is_eligible: EligibilityCheck
) -> Section:
    """Return a recommendation for each of `rankings` except calibration, and the production-ready cells of `rows`.

    A recommended model is within the limits of `criteria`, and `is_eligible` accepts it.
    """
    rankings = [ranking for ranking in rankings if ranking.name != CALIBRATION]
    blocks: list[Block] = []
    if rankings:
        table_rows = [_build_table_row(ranking, criteria, is_eligible) for ranking in rankings]
        blocks += [Table(_HEADER, table_rows, "llrlrw"), *_list_warnings(rankings)]
    limits = (
        ("memory at most {:g} MiB", criteria.max_memory),
        ("e2e p50 at most {:g} ms", criteria.max_latency),
        ("accuracy at least {:g} in every language", criteria.min_language),
    )
    if descriptions := [template.format(limit) for template, limit in limits if limit]:
        blocks.append(Text(f"Limits on the recommendation: {', '.join(descriptions)}."))
    blocks += [_describe_ready_cells(rows, criteria), *_list_calibration_warnings(rows)]
    return Section("Recommendations", blocks, in_markdown=True, in_terminal=True)


def _build_table_row(ranking: Ranking, criteria: Criteria, is_eligible: EligibilityCheck) -> list[TableCell]:
    group = ranking.groups[0]
    best_accuracy = group[0].accuracy
    best_models = format_truncated_list([summary.model for summary in group if summary.accuracy == best_accuracy], 2)
    recommendation = recommend_model(group, criteria, is_eligible)
    model: TableCell = "-"
    accuracy = ""
    if recommendation.summary:
        model = StyledValue(recommendation.summary.model, "warning" if recommendation.is_provisional else "success")
        accuracy = format_number(recommendation.summary.accuracy, 3)
    return [ranking.name, best_models, format_number(best_accuracy, 3), model, accuracy, recommendation.reason]


def _list_warnings(rankings: Sequence[Ranking]) -> Iterator[Text]:
    if excluded_models := _describe_excluded_models(rankings):
        names = format_truncated_list(excluded_models)
        yield Text(f"Excluded because of missing cells or different samples: {names}.", "warning")
    if mixed_models := [summary.model for summary in rankings[0].summaries if summary.has_several_digests]:
        names = format_truncated_list(mixed_models)
        yield Text(f"The cells of {names} come from more than one set of weights.", "warning")
    if any(len({summary.sample_count for summary in ranking.groups[0]}) > 1 for ranking in rankings):
        yield Text(_SAMPLE_COUNT_WARNING, "warning")


def _describe_excluded_models(rankings: Sequence[Ranking]) -> list[str]:
    """Name each model that is outside the first group of a ranking, with those rankings unless it is all of them."""
    ranking_names = defaultdict(list)
    for ranking in rankings:
        included_models = {summary.model for summary in ranking.groups[0]}
        models = [summary.model for summary in ranking.summaries] + [row.model_tag for row in ranking.unmeasured]
        for model in dict.fromkeys(models):
            if model not in included_models:
                ranking_names[model].append(ranking.name)
    return [
        f"{model} ({', '.join(names)})" if len(names) < len(rankings) else model
        for model, names in ranking_names.items()
    ]


def _describe_ready_cells(rows: Sequence[Result], criteria: Criteria) -> Text:
    ready_rows = group_by_model(row for row in rows if row.task != CALIBRATION and is_ready(row, criteria))
    descriptions = []
    for model_rows in sorted(ready_rows.values(), key=len, reverse=True):
        cells = format_count(len(model_rows), "cell") if len(model_rows) > 1 else format_cell_name(model_rows[0])
        descriptions.append(f"{model_rows[0].model_tag} ({cells})")
    rule = f"accuracy at least {criteria.ready_accuracy:.2f} and e2e p50 at most {criteria.ready_latency:g} ms"
    names = format_truncated_list(descriptions) or "no cell"
    return Text(f"Production-ready, with {rule}, excluding calibration: {names}.")


def _has_low_calibration(row: Result) -> bool:
    """Return whether `row` is a calibration cell whose entire 95% interval is below `_MIN_CALIBRATION_ACCURACY`."""
    if row.task != CALIBRATION or row.accuracy_high is None:
        return False
    return row.accuracy_high < _MIN_CALIBRATION_ACCURACY and (row.n_samples or 0) >= _MIN_CALIBRATION_SAMPLE_COUNT


def _list_calibration_warnings(rows: Sequence[Result]) -> Iterator[Text]:
    low_rows = group_by_model(filter(_has_low_calibration, rows))
    worst_rows = [min(model_rows, key=lambda row: row.accuracy or 0) for model_rows in low_rows.values()]
    if descriptions := [f"{row.model_tag} ({row.accuracy:.2f} in {row.language})" for row in worst_rows]:
        yield Text(
            f"Warning: calibration is under {_MIN_CALIBRATION_ACCURACY:.2f} for "
            f"{format_truncated_list(descriptions, 8)}. The task is easy, so check for a setup error, such as a wrong "
            "chat template, before you rely on the other scores.",
            "warning",
        )
