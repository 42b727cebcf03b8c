"""How a cell's model, server and settings deviate from the published protocol."""

from collections.abc import Iterator

from pytest_modeleval.config.candidates import Candidate, Sampling
from pytest_modeleval.core.model_names import parse_quantization_bits
from pytest_modeleval.core.results import Result
from pytest_modeleval.suites.mobile import protocol


def list_model_deviations(result: Result, candidate: Candidate) -> Iterator[str]:
    """Yield each way in which `candidate` deviated from the protocol in `result`, which must have an accuracy."""
    yield from _list_token_limit_deviations(result, candidate)
    yield from _list_sampling_deviations(result, candidate)
    if result.backend != protocol.SERVER:
        yield f"the server is {result.backend}, not {protocol.SERVER}"
    extras = result.typed_extras
    gguf_quantization = extras.admission.quantization if extras.admission else None
    quantization = gguf_quantization or candidate.quantization or ""
    if not (bits := parse_quantization_bits(quantization)):
        yield "the quantization is not known"
    elif bits > protocol.MAX_QUANTIZATION_BITS:
        yield f"{quantization} is above {protocol.MAX_QUANTIZATION_BITS} bits"
    if extras.judge and candidate.matches_name([extras.judge]):
        yield "the model was its own judge"


def _list_token_limit_deviations(result: Result, candidate: Candidate) -> Iterator[str]:
    settings = result.typed_extras.settings
    context_tokens = min(settings.get("num_ctx", candidate.num_ctx), candidate.num_ctx)
    if context_tokens != protocol.CONTEXT_TOKENS:
        cause = ", the limit of the model or its server" if context_tokens < candidate.num_ctx else ""
        yield f"a window of {context_tokens} tokens{cause}, not {protocol.CONTEXT_TOKENS}"
    if settings.get("num_ctx") != context_tokens and not any(attempt.prompt_tokens for attempt in result.samples):
        yield "the window was not enforced, since no tokens were counted"
    if settings.get("max_tokens", context_tokens) < context_tokens:
        yield f"output is capped at {settings['max_tokens']} tokens"


def _list_sampling_deviations(result: Result, candidate: Candidate) -> Iterator[str]:
    settings = result.typed_extras.settings
    temperature, expected_temperature = settings["temperature"], protocol.get_temperature(candidate.think)
    if temperature != expected_temperature:
        yield f"the temperature is {'not set' if temperature is None else temperature}, not {expected_temperature:g}"
    for name, default in Sampling().model_dump(exclude={"temperature", "seed", "max_tokens"}).items():
        if settings.get(name, default) != default:
            yield f"{name} is {settings[name]:g}, not {default:g}"
    if any(attempt.thinking for attempt in result.samples) != bool(candidate.think):
        yield "no reasoning was seen, though it is on" if candidate.think else "the model reasoned, though that is off"
