"""The report section on the Mobile Device Benchmark Set."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from pytest_modeleval.analysis.ranking import ModelSummary
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.core.results import JUDGE_FAILED, SCORING_FAILED, Result, format_task_name
from pytest_modeleval.report.blocks import (
    Block,
    Collapsible,
    Heading,
    Section,
    StyledValue,
    Table,
    TableCell,
    Text,
    format_number,
)
from pytest_modeleval.report.sections.samples import get_anchor
from pytest_modeleval.suites.mobile.protocol import ADMISSION_BYTES, COMPONENTS, TIME_LIMIT_SECONDS, Component
from pytest_modeleval.suites.mobile.summary import (
    format_context_size,
    format_reasoning,
    get_admission,
    get_missing_score_reason,
    group_mobile_results,
    is_too_large,
    remove_configuration_label,
)
from pytest_modeleval.suites.mobile.time_limit import compute_time_limited_accuracy

_TITLE = "Mobile Device Benchmark Set"
_SCORE_HEADER = ("model", "overall", "95%", *(component.title for component in COMPONENTS))
_SCORE_LEGEND = (
    "Scores are from 0 to 100. Overall is the unweighted mean of the five components, and requires all of them. The "
    "floor is the score for declining every sample of the full datasets. Only a tenth of Omniscience is public, so "
    "its score is an estimate."
)
_TIME_LIMIT_LEGEND = f"The same attempts, where those whose output would take over {TIME_LIMIT_SECONDS} s score 0."
_MISSING_SPEED_NOTE = (
    "A score here requires a speed, measured or from --modeleval-device-tps, and samples with token counts."
)
_UNKNOWN_DEVIATIONS = ("unknown, because a baseline does not store them",)

type _RowsByModel = Mapping[str, Sequence[Result]]


def build_section(rows: Sequence[Result], criteria: Criteria) -> Section:
    """Return the section on those of `rows` that belong to the set. `criteria` gives the device speeds."""
    sorted_rows = sorted(group_mobile_results(rows).values(), key=_get_sort_key)
    models = {model_rows[0].model_tag: model_rows for model_rows in sorted_rows}
    if not models:
        return Section(_TITLE, [])
    eligibility_rows = [[model, *_format_eligibility(model_rows)] for model, model_rows in models.items()]
    blocks = [
        _build_score_table(models),
        Text(_SCORE_LEGEND, "muted"),
        Collapsible("Breakdown of BFCL and Omniscience", [_build_breakdown_table(models)]),
        *_build_time_limit_blocks(models, criteria.device_tps),
        Heading(f"Eligibility: weights and an 8K cache within {ADMISSION_BYTES / 1e9:g} GB"),
        Table(["model", "status", "weights", "cache", "GB"], eligibility_rows, "llr"),
        Heading("Deviations from the protocol"),
        *(_describe_deviations(model, model_rows) for model, model_rows in models.items()),
    ]
    return Section(_TITLE, blocks, in_markdown=True, in_terminal=True)


def _get_sort_key(rows: Sequence[Result]) -> tuple[int, bool, float]:
    """Sort models by context size, then eligible ones first, then by descending overall score."""
    score_key = 1 if get_missing_score_reason(rows) else -ModelSummary(rows).accuracy
    return rows[0].typed_extras.window or 0, is_too_large(rows), score_key


def _build_score_table(models: _RowsByModel) -> Table:
    table_rows = [
        [
            _format_model_name(rows),
            *_format_scores(rows),
            _format_truncated_count(rows),
            format_context_size(rows[0]),
            format_reasoning(rows[0]),
        ]
        for rows in models.values()
    ]
    floors = [component.floor for component in COMPONENTS]
    table_rows.append(["(floor)", _format_score(fmean(floors)), "", *map(_format_score, floors), "", "", ""])
    return Table([*_SCORE_HEADER, "out of tokens", "context", "reasoning"], table_rows)


def _format_model_name(rows: Sequence[Result]) -> TableCell:
    model = rows[0].model_tag
    return StyledValue(f"{model} (too large)", "failure") if is_too_large(rows) else model


def _format_score(fraction: float | None) -> str:
    return format_number(None if fraction is None else 100 * fraction, 1)


def _format_scores(rows: Sequence[Result]) -> list[TableCell]:
    """Return the overall score of `rows`, its interval, and the score of each component."""
    overall = interval = "-"
    if not get_missing_score_reason(rows):
        summary = ModelSummary(rows)
        overall = _format_score(summary.accuracy)
        interval = f"{_format_score(max(0, summary.low))}-{_format_score(min(1, summary.high))}"
    return [overall, interval, *(_format_component_score(component, rows) for component in COMPONENTS)]


def _format_component_score(component: Component, model_rows: Sequence[Result]) -> TableCell:
    rows = [row for row in model_rows if format_task_name(row) in component.cells]
    if any(row.status == "error" for row in rows):
        return StyledValue("failed", "failure")
    if sum(row.accuracy is not None for row in rows) < len(component.cells):
        return "-"
    return StyledValue(_format_score(ModelSummary(rows).accuracy), link=get_anchor(rows[0]) if len(rows) == 1 else None)


def _format_truncated_count(rows: Sequence[Result]) -> str:
    """Return how many attempts of `rows` exceeded `max_tokens` or the context, and the number of all attempts."""
    outcomes = sum((Counter(row.typed_extras.outcomes) for row in rows), Counter[str]())
    return f"{outcomes['out_of_tokens'] + outcomes['too_long']} of {outcomes.total()}" if outcomes else "-"


def _build_breakdown_table(models: _RowsByModel) -> Table:
    bfcl_modes = COMPONENTS[0].cells
    table_rows = []
    for model, rows in models.items():
        accuracies = {format_task_name(row): row.accuracy for row in rows}
        omniscience = next((row.typed_extras for row in rows if row.metric), None)
        rates = (omniscience.correct_rate, omniscience.hallucination_rate) if omniscience else (None, None)
        fractions = [*map(accuracies.get, bfcl_modes), *rates]
        table_rows.append([model, *map(_format_score, fractions)])
    return Table(["model", *bfcl_modes, "correct", "hallucination"], table_rows)


def _build_time_limit_blocks(models: _RowsByModel, device_tps: Mapping[str, float]) -> Iterator[Block]:
    """Yield the time-limited scores. `device_tps` overrides the measured speeds by model, and under "" for the rest."""
    stated_speeds = {name.lower(): tps for name, tps in device_tps.items()}
    model_names = {model: remove_configuration_label(model).lower() for model in models}
    table_rows = []
    has_missing_scores = False
    for model, rows in models.items():
        stated_tps = stated_speeds.get(model_names[model], stated_speeds.get(""))
        limited_rows = [
            row if row.accuracy is None else compute_time_limited_accuracy(row, stated_tps or row.tps_p50)
            for row in rows
        ]
        has_missing_scores |= None in limited_rows
        scores = _format_scores([row for row in limited_rows if row])
        speed = f"{stated_tps:g} stated" if stated_tps else _format_measured_speed(rows)
        table_rows.append([_format_model_name(rows), *scores, speed])
    yield Heading("Within one minute")
    yield Table([*_SCORE_HEADER, "tokens/s"], table_rows)
    yield Text(f"{_TIME_LIMIT_LEGEND} {_MISSING_SPEED_NOTE}" if has_missing_scores else _TIME_LIMIT_LEGEND, "muted")
    if unknown_names := sorted(stated_speeds.keys() - {"", *model_names.values()}):
        names = format_truncated_list(unknown_names)
        yield Text(f"A speed is stated for {names}, and no model here has that name.", "warning")


def _format_measured_speed(rows: Sequence[Result]) -> str:
    """Return the range of the median speeds of `rows`, or "-" if none was timed."""
    speeds = [row.tps_p50 for row in rows if row.tps_p50]
    if not speeds:
        return "-"
    lowest, highest = f"{min(speeds):.1f}", f"{max(speeds):.1f}"
    return f"{lowest} measured" if lowest == highest else f"{lowest}-{highest} measured"


def _format_eligibility(rows: Sequence[Result]) -> list[TableCell]:
    """Return the eligibility of the model of `rows`, and the sizes of its weights, its cache and both, in GB."""
    admission = get_admission(rows)
    has_model_error = any(
        row.status == "error" and not str(row.error).startswith((SCORING_FAILED, JUDGE_FAILED)) for row in rows
    )
    if admission is None or admission.eligible is None:
        cause = "its cache layout is not known" if admission else "its GGUF file was not available"
        suffix = "; failed to run" if has_model_error else ""
        status = StyledValue(f"unknown: {cause}{suffix}", "warning")
    elif not admission.eligible:
        status = StyledValue("too large", "failure")
    elif has_model_error:
        status = StyledValue("eligible but failed to run", "failure")
    else:
        status = StyledValue("eligible", "success")
    if admission is None:
        return [status, "-", "-", "-"]
    total_bytes = admission.cache_bytes and admission.weights_bytes + admission.cache_bytes
    sizes = admission.weights_bytes, admission.cache_bytes, total_bytes
    return [status, *(format_number(None if size is None else size / 1e9, 2) for size in sizes)]


def _describe_deviations(model: str, rows: Sequence[Result]) -> Text:
    """Return the deviations of `rows` from the protocol. One that affects only some tasks names them."""
    measured_rows = [row for row in rows if row.accuracy is not None]
    task_names = defaultdict(list)
    for row in measured_rows:
        deviations = row.typed_extras.departures
        for deviation in _UNKNOWN_DEVIATIONS if deviations is None else deviations:
            task_names[deviation].append(format_task_name(row))
    descriptions = [
        f"{deviation} ({', '.join(names)})" if len(names) < len(measured_rows) else deviation
        for deviation, names in task_names.items()
    ]
    if reason := get_missing_score_reason(rows):
        descriptions.insert(0, f"no overall score, {reason}")
    text = f"{model}: {'; '.join(descriptions) or 'none'}."
    if judges := dict.fromkeys(filter(None, (row.typed_extras.judge for row in measured_rows))):
        text += f" Judged by {', '.join(judges)}."
    return Text(text, "warning" if descriptions else "")
