"""Classifies the server errors that report a failure of the model, which scores 0 and is never retried."""

import re

from pytest_modeleval.backends.http.errors import ServerError
from pytest_modeleval.core.chat import Request
from pytest_modeleval.core.results import Outcome

# These statuses reject the key, the model name or the request rate, whatever their message contains.
_RUN_FAILURE_STATUSES = (401, 403, 404, 429, 529)
# Ollama and llama-server report a parser error with status 500, or inside the stream. A 400 is about the request body.
_PARSER_STATUSES = (200, 500)

# Matched anywhere in the message, in this order: a parser error can quote model output that matches a later pattern.
_PATTERNS: dict[Outcome, tuple[str, ...]] = {
    "unparsable": (
        "Failed to parse input at pos",  # llama-server
        "produced output that does not match the expected",  # llama-server
        "error parsing tool call",  # Ollama: harmony
    ),
    "too_long": (
        "exceeds the context length",  # Ollama 0.24
        "longer than the (model's )?context length",  # Ollama 0.40, SGLang
        "maximum context length",  # Ollama's MLX runner, OpenAI, vLLM
        "exceeds the available context size",  # llama-server; Ollama forwards it without the type
        "exceed_context_size_error",
        "context_length_exceeded",  # OpenAI
        "prompt is too long",  # Anthropic
        "greater than the context length",  # LM Studio
        "loaded with context length of only",
        "Cannot truncate prompt with n_keep",
        "longer than the maximum model length",  # vLLM
        "the model's context length is only",
        "is too long to fit into the model",
        r"`inputs` tokens \+ `max_new_tokens` must be",  # TGI
    ),
    "out_of_tokens": ("support mid-generation context overflow",),  # LM Studio
    "looped": ("token repeat limit reached",),  # Ollama
}

# Many of these are generic, so they are matched only at the start of the message, and only if the request has tools.
_TOOL_CALL_PATTERNS: dict[Outcome, tuple[str, ...]] = {
    # llama-server's grammar allows no end of sequence inside a call, so only a token limit truncates its arguments.
    "out_of_tokens": ("llama-server returned invalid tool call arguments for .*: unexpected end of JSON input",),
    "unparsable": (
        "llama-server returned invalid tool call arguments for ",
        # llama-server
        "Invalid diff: ",
        "Unexpected empty grammar stack after accepting piece",
        # Go's XML and JSON errors, which Ollama's qwen3-coder, qwen3.5, qwen3-vl and ministral parsers do not wrap
        "XML syntax error on line ",
        "expected element type <",
        "xml: ",
        r"EOF( \(\w+\))?$",
        "invalid character '",
        "unexpected end of JSON input",
        "json: cannot unmarshal ",
        "Value looks like object, but can't find closing",
        # Ollama's other parser errors
        "failed to parse (JSON|XML): ",
        "empty function name",
        "tool '.*' not found",
        "mismatched arg_key and arg_value counts",
        "incomplete GLM tool call",
        'tool ".*" arguments: ',
        "expected 'call:' prefix",
        r"expected '\{' in tool call",
        "invalid arguments in call to tool ",
        "(failed to parse|empty) Laguna (JSON )?tool call",
        "(invalid|missing) Inkling2 tool ",
        r"(invalid|incomplete) DeepSeek V4\.1 (tool|parameter) ",
        r'DeepSeek V4\.1 parameter "',
        "parse Glimmer call",
        "ripple: (unterminated tool call|invalid tool |empty function name|tool arguments must)",
        "nemochonk: the response ended inside a tool call",
    ),
}
# Added by Ollama to an error in llama-server's stream, and by llama-server to an exception in a slot.
_PREFIXES = r"(llama-server \w+ error: )?(got exception: )?"


def classify_model_failure(error: ServerError, request: Request) -> Outcome | None:
    """Return the outcome of `request` if `error` is a failure of the model, or None if it is a failure of the run."""
    if error.status in _RUN_FAILURE_STATUSES:
        return None
    if request.tools and error.status in _PARSER_STATUSES:
        for outcome, patterns in _TOOL_CALL_PATTERNS.items():
            if re.match(f"{_PREFIXES}({'|'.join(patterns)})", error.server_message, re.DOTALL):
                return outcome
    for outcome, patterns in _PATTERNS.items():
        if re.search("|".join(patterns), error.server_message):
            return outcome
    return None
