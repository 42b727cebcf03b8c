"""Pure functions that turn a finished cell into its `Result`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_modeleval.analysis.intervals import compute_percentile
from pytest_modeleval.analysis.metrics import estimate_accuracy
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import Failure, RunError
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.redaction import get_redacted_message, redact_result
from pytest_modeleval.core.results import (
    JUDGE_FAILED,
    KEY_COLUMNS,
    SCORING_FAILED,
    Attempt,
    Result,
    compute_sample_scores,
)
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.hardware import get_host_name
from pytest_modeleval.engine.records import CellRequests, FinishedCell, Measurement, Response, WorkItem
from pytest_modeleval.engine.warnings import get_reasoning_max_tokens, list_warnings
from pytest_modeleval.storage.checkpoints import Timing
from pytest_modeleval.system.gpu import MIB

_ERROR_PREFIXES = {"score": SCORING_FAILED, "judge": JUDGE_FAILED}
_PERCENTILE_COLUMNS = {"ttft_ms": "ttft_p{}_ms", "tps": "tps_p{}", "e2e_ms": "e2e_p{}_ms"}


def build_result(
    finished: FinishedCell, settings: Settings, digests: Mapping[str, str | None], max_tokens_hint: str | None
) -> Result:
    """Return the result of the scored cell `finished`. After a failure it has the finished attempts and no metrics.

    `digests` identify the embedder and the judge. `max_tokens_hint` names the project's setting for the output limit,
    if that is not in candidates.yaml or task.yaml.
    """
    cell, measurement, failure = finished.cell, finished.measurement, finished.failure
    task = cell.dataset.task
    columns: dict[str, Any] = dict(zip(KEY_COLUMNS, cell.key, strict=True), backend=cell.candidate.backend)
    if failure:
        columns |= {"status": failure.kind, "error": format_failure(failure, is_private=task.private)}
    if not measurement:
        return task.annotate_result(Result(**columns), cell.candidate, finished.weights)

    attempts = tuple(
        _build_attempt(cell, item, response, measurement.timings.get(item.index))
        for item, response in zip(measurement.requests.items, measurement.responses, strict=True)
        if response
    )
    extras = _describe_provenance(cell, measurement, attempts, settings, digests)
    if not failure:
        columns |= _compute_accuracy_columns(attempts, task.metric)
        columns |= _compute_resource_columns(measurement, attempts)
        extras = {
            **task.summarize(attempts),
            "outcomes": Counter(attempt.outcome for attempt in attempts),
            "n_timed": sum(attempt.e2e_ms is not None for attempt in attempts),
            "n_reused": sum(attempt.reused for attempt in attempts),
            "n_out_of_turn": sum(attempt.out_of_turn for attempt in attempts),
            **measurement.memory.methods,
            "notes": list_warnings(cell, measurement, attempts, settings, max_tokens_hint),
            **extras,
        }
    identity = measurement.model_info.identity
    result = Result(
        **columns,
        host=get_host_name(identity),
        gpu=measurement.hardware.gpu,
        digest=identity.digest,
        server_version=identity.server_version,
        ollama_version=identity.server_version if cell.candidate.backend == "ollama" else None,
        extras_json=json.dumps(extras),
        samples=attempts,
    )
    result = task.annotate_result(result, cell.candidate, finished.weights)
    return redact_result(result) if task.private else result


def format_failure(failure: Failure, *, is_private: bool) -> str:
    """Return the `error` column for `failure`. If `is_private`, omit any text that may quote a sample."""
    message = failure.message
    may_quote_sample = failure.stage == "generate" or failure.sample_id is not None
    if is_private and may_quote_sample and isinstance(error := failure.to_error(), RunError):
        message = get_redacted_message(error)
    if failure.sample_id is not None:
        message = f"sample {failure.sample_id}: {message}"
    return _ERROR_PREFIXES.get(failure.stage, "") + message


def _build_attempt(cell: Cell, item: WorkItem, response: Response, timing: Timing | None) -> Attempt:
    sample, reply, score = item.sample, response.reply, response.score
    ttft_ms = tps = e2e_ms = None
    if timing:
        ttft_ms, tps, e2e_ms = (value and round(value, 2) for value in timing)
    return Attempt(
        id=sample.id,
        hash=sample.hash,
        repeat=item.repeat,
        reply=reply.text,
        thinking=reply.thinking,
        outcome=reply.outcome,
        score=score.value if score else None,
        details=score.details if score else {},
        prompt_tokens=reply.prompt_tokens,
        output_tokens=reply.output_tokens,
        ttft_ms=ttft_ms,
        tps=tps,
        e2e_ms=e2e_ms,
        input=item.messages[-1]["content"],
        expected=cell.dataset.task.format_expected(sample.row),
        prompt_hash=compute_hash(item.messages),
        isolated=response.request_mode == "isolated",
        reused=response.is_cached
        and not timing,  # a cached reply with a timing is from this run, before it was resumed
        out_of_turn=response.request_mode == "unordered",
    )


def _compute_accuracy_columns(attempts: Sequence[Attempt], metric: str | None) -> dict[str, Any]:
    # Repeats of a sample are not independent, so the interval is over samples.
    sample_means = list(compute_sample_scores(attempts).values())
    accuracy, lower_bound, upper_bound = estimate_accuracy(sample_means, metric)
    return {
        "n_samples": len(sample_means),
        "accuracy": round(accuracy, 6),
        "accuracy_low": round(lower_bound, 6),
        "accuracy_high": round(upper_bound, 6),
        "n_unusable": sum(attempt.outcome != "ok" for attempt in attempts),
    }


def _compute_resource_columns(measurement: Measurement, attempts: Sequence[Attempt]) -> dict[str, Any]:
    columns: dict[str, Any] = {
        "vram_resident_mb": measurement.memory.vram_resident_mb,
        "vram_peak_mb": measurement.memory.vram_peak_mb,
        "ram_peak_mb": measurement.memory.ram_peak_mb,
    }
    for field_name, column_format in _PERCENTILE_COLUMNS.items():
        values = [value for attempt in attempts if (value := getattr(attempt, field_name)) is not None]
        for percent in (50, 95):
            columns[column_format.format(percent)] = compute_percentile(values, percent)
    return columns


def _describe_provenance(
    cell: Cell,
    measurement: Measurement,
    attempts: Sequence[Attempt],
    settings: Settings,
    digests: Mapping[str, str | None],
) -> dict[str, Any]:
    task, candidate, identity = cell.dataset.task, cell.candidate, measurement.model_info.identity
    extras = {
        "settings": _describe_sent_settings(cell, measurement, settings),
        # Not in `settings`: it depends on the replies, and the gate treats a changed setting as another model.
        "reasoning_max_tokens": get_reasoning_max_tokens(measurement, attempts),
        "data_hash": compute_hash([(sample.id, sample.hash) for sample in measurement.requests.samples]),
        "prompt_hash": _compute_prompt_hash(measurement.requests),
        "scorer": task.scorer.describe() if task.scorer_varies else None,
        "embedder": settings.embed_model if task.scorer.needs_embedder else None,
        "judge": settings.judge if task.scorer.needs_judge else None,
        **digests,
        "template_hash": compute_hash(identity.template) if identity.template else None,
        "accelerator": measurement.hardware.accelerator,
        "weights_mb": round(identity.weights_bytes / MIB) if identity.weights_bytes else None,
        "metric": task.metric,
        "listed_in": cell.listed_in,
        "tier": candidate.tier,
        **candidate.model_dump(include={"family", "size_b", "variant", "quantization", "expected_vram_mb"}),
    }
    return {key: value for key, value in extras.items() if value is not None}


def _describe_sent_settings(cell: Cell, measurement: Measurement, settings: Settings) -> dict[str, Any]:
    request, deviations = measurement.requests.template, measurement.deviations
    requested = {
        **request.sampling,
        "max_tokens": request.max_tokens,
        "json_mode": request.json_mode,
        "num_ctx": cell.candidate.num_ctx,
        "think": request.think,
    }
    sent: dict[str, Any] = {"temperature": None}  # None shows that it was not sent, so replies need not repeat
    sent |= {name: value for name, value in requested.items() if name not in deviations.unsent_parameters}
    if measurement.hardware.num_ctx:
        sent["num_ctx"] = measurement.hardware.num_ctx
    if request.schema:
        sent["schema"] = compute_hash(request.schema)
    sent["repeats"] = cell.dataset.task.get_repeat_count(settings.repeats)
    return {**sent, **measurement.model_info.identity.server_settings, **deviations.extra_settings}


def _compute_prompt_hash(requests: CellRequests) -> str:
    system_prompts = dict.fromkeys(message["content"] for message in requests.template.messages[:-1])
    contents = (message["content"] for item in requests.first_repeat_items for message in item.messages)
    return compute_hash([*system_prompts, *(content for content in contents if content not in system_prompts)])
