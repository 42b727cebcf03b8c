"""The warnings that a reader needs before trusting a result. They are stored as `notes` in `extras_json`."""

from collections.abc import Iterator, Sequence

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Request
from pytest_modeleval.core.results import Attempt
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.records import Measurement
from pytest_modeleval.scorers.json_reply import is_fenced


def list_warnings(
    cell: Cell, measurement: Measurement, attempts: Sequence[Attempt], settings: Settings, max_tokens_hint: str | None
) -> list[str]:
    """Return the warnings for the `attempts` of `cell`. `max_tokens_hint` replaces the name of the output limit."""
    return [
        *_check_settings(cell, measurement),
        *_check_hardware(measurement),
        *_check_replies(cell, measurement, attempts, settings),
        *_check_lengths(cell, measurement, attempts, max_tokens_hint),
    ]


def get_reasoning_max_tokens(measurement: Measurement, attempts: Sequence[Attempt]) -> int | None:
    """Return the output limit of the `attempts` that had reasoning although `think` is off; None if there are none."""
    request = measurement.requests.template
    has_budget = request.reasoning_budget and "max_tokens" not in measurement.deviations.unsent_parameters
    if has_budget and any(attempt.thinking for attempt in attempts):
        return request.get_token_limit(has_reasoning=True)
    return None


def _check_settings(cell: Cell, measurement: Measurement) -> Iterator[str]:
    candidate, deviations, num_ctx = cell.candidate, measurement.deviations, measurement.hardware.num_ctx
    unsent_parameters = deviations.unsent_parameters
    yield from deviations.notes
    if ignored_options := sorted(candidate.options.model_fields_set.intersection(unsent_parameters)):
        yield f"this backend does not accept {', '.join(ignored_options)}"
    if "temperature" in unsent_parameters and not deviations.is_user_function:
        yield "the server rejected the temperature, so it used its own default"
    if "json_mode" in unsent_parameters and not deviations.is_user_function:
        yield "the server did not enforce JSON mode; the replies were validated afterwards"
    has_requested_context = "num_ctx" not in unsent_parameters or "num_ctx" in candidate.model_fields_set
    if has_requested_context and num_ctx and num_ctx != candidate.num_ctx:
        yield f"the server's context is {num_ctx} tokens, not the requested {candidate.num_ctx}"


def _check_hardware(measurement: Measurement) -> Iterator[str]:
    yield from measurement.hardware.warnings
    yield from measurement.server_warnings
    if measurement.memory.methods.get("vram_peak_method") == "nvml_device_delta":
        yield "NVML reported no VRAM for the server's processes, so its VRAM is the increase on all GPUs since the load"


def _check_replies(
    cell: Cell, measurement: Measurement, attempts: Sequence[Attempt], settings: Settings
) -> Iterator[str]:
    candidate, task = cell.candidate, cell.dataset.task
    if not candidate.think and any(attempt.thinking for attempt in attempts):
        limit = get_reasoning_max_tokens(measurement, attempts)
        limit_note = f"; replies with reasoning had max_tokens={limit}" if limit else ""
        yield f"the model reasoned although thinking is off{limit_note}"
    if refusal_count := sum(attempt.outcome != "ok" and "refusal" in attempt.details for attempt in attempts):
        yield f"{refusal_count} of {len(attempts)} replies were refusals or were blocked by a content filter"
    if settings.latency_samples and all(attempt.e2e_ms is None for attempt in attempts):
        yield "no request was timed: each was rejected or aborted, or the server may have cached its prompt"
    if task.json_mode and (fenced_count := sum(is_fenced(attempt.reply) for attempt in attempts)):
        yield f"{fenced_count} of {len(attempts)} replies put their JSON in a code fence, which was removed"
    if task.scorer.needs_judge and settings.judge and candidate.matches_name([settings.judge]):
        yield "the model judged its own replies"
    rows_by_id = {sample.id: sample.row for sample in measurement.requests.samples}
    yield from task.list_warnings([(rows_by_id[attempt.id], attempt) for attempt in attempts])


def _check_lengths(
    cell: Cell, measurement: Measurement, attempts: Sequence[Attempt], max_tokens_hint: str | None
) -> Iterator[str]:
    """Name the setting to raise if most attempts exceed a length limit."""
    overlong_attempts = [attempt for attempt in attempts if attempt.outcome in ("too_long", "out_of_tokens")]
    if 2 * len(overlong_attempts) <= len(attempts):
        return
    request = measurement.requests.template
    truncated_count = sum(_has_reached_token_limit(attempt, request) for attempt in overlong_attempts)
    if 2 * truncated_count > len(overlong_attempts):
        is_task_limit = cell.dataset.task.max_tokens and not cell.candidate.options.max_tokens
        default_hint = "the task's `max_tokens`" if is_task_limit else "`options: {max_tokens: N}`"
        reasoning_only_count = sum(bool(attempt.thinking) and not attempt.reply for attempt in overlong_attempts)
        phase = " while thinking" if 2 * reasoning_only_count > len(overlong_attempts) else ""
        hint = max_tokens_hint or default_hint
        yield f"most replies reached the output limit{phase}; to allow longer ones, raise {hint}"
    elif "num_ctx" in measurement.deviations.unsent_parameters:
        yield "most samples did not fit the context; raise it in the server's own settings"
    else:
        yield "most samples did not fit the context; raise `num_ctx` or --modeleval-num-ctx"


def _has_reached_token_limit(attempt: Attempt, request: Request) -> bool:
    limit = request.get_token_limit(has_reasoning=bool(attempt.thinking))
    return attempt.outcome == "out_of_tokens" and (attempt.output_tokens or limit) >= limit
