"""Which server errors are the model's failures, with the messages that the servers send."""

import contextlib

import pytest
from backend_models import TOOLS, make_request, open_backend_model
from fake_server import FakeServer, ScriptedResponse

from pytest_modeleval.backends.hosted.openai import OpenAiCompatBackend
from pytest_modeleval.backends.ollama.backend import Ollama
from pytest_modeleval.core.errors import RunError

PLAIN_REQUEST = make_request(max_tokens=10)
TOOL_REQUEST = make_request(max_tokens=10, tools=TOOLS)
TOO_LONG_MESSAGES = [
    "the input length exceeds the context length",
    "the prompt is longer than the context length currently available to the model; shorten the prompt",
    "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "llama-server chat error: request (5000 tokens) exceeds the available context size (4096 tokens)",
    "input length (5000 tokens) exceeds the model's maximum context length (4096 tokens)",
    "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)",
    "The decoder prompt (length 8357) is longer than the maximum model length of 8192.",
    "You passed 16385 input tokens and requested 0 output tokens. However, the model's context length is only 16384",
    "The prompt (total length 25938) is too long to fit into the model (context length 4096).",
]
PARSER_MESSAGES = [
    "failed to parse JSON: invalid character '}' after object key",
    "empty function name",
    "XML syntax error on line 3: element <parameter> closed by </function>",
    "expected element type <function> but have <parameter>",
    "EOF",
    "invalid character '\\'' looking for beginning of object key string",
    "unexpected end of JSON input",
    "json: cannot unmarshal array into Go value of type api.ToolCallFunction",
    "tool 'get_wether' not found",
    "tool 'prompt is too long\n' not found",
    "failed to parse XML: XML syntax error on line 1: unexpected EOF",
    "mismatched arg_key and arg_value counts: 2 keys, 1 values",
    'incomplete GLM tool call: tool "x" is not declared',
    "expected 'call:' prefix",
    "expected '{' in tool call",
    'invalid arguments in call to tool "x": repair failed to produce valid JSON arguments',
    "failed to parse Laguna JSON tool call arguments: unexpected end of JSON input",
    "empty Laguna tool call name",
    'missing Inkling2 tool name for header "x"',
    "incomplete DeepSeek V4.1 parameter value",
    'parse Glimmer call to "x": missing name',
    "ripple: unterminated tool call",
    "nemochonk: the response ended inside a tool call",
    "llama-server returned invalid tool call arguments for \"x\": invalid character 'a' after object key",
    "llama-server chat error: Invalid diff: now finding less tool calls!",
    "got exception: Unexpected empty grammar stack after accepting piece: = (28)",
]
RUN_FAILURES = [
    (404, "model 'tiny:1b' not found"),
    (500, "model 'tiny:1b' not found"),
    (400, "registry.ollama.ai/library/tiny:1b does not support tools"),
    (400, "invalid tool call arguments"),
    (500, "Failed to parse tool call arguments as JSON: syntax error"),  # of a message in the request
    (500, "Failed to parse tools: Missing tool type; tools = []"),
    (500, "DeepSeek V4.1 tool calls require an assistant turn"),
    (500, "an error was encountered while running the model: unexpected EOF"),
    (500, "error unmarshalling llama-server response: invalid character 'x' looking for beginning of value"),
    (500, "Context size has been exceeded."),  # by all slots together
    (429, "Too many requests near the maximum context length"),
]


@pytest.fixture(scope="module", params=[Ollama, OpenAiCompatBackend])
def get_outcome(request):
    """Return a function that maps a scripted error to its outcome, or to None for a failure of the run."""
    server = FakeServer()
    with open_backend_model(request.param, server.url) as model:

        def get_outcome(chat_request, status, message):
            error = message if request.param is Ollama else {"message": message, "type": "api_error"}
            server.script = {"": ScriptedResponse(status=status, error=error)}
            with contextlib.suppress(RunError):
                return model.generate_reply(chat_request).outcome
            return None

        yield get_outcome
    server.stop()


@pytest.mark.parametrize("status", [200, 400, 500])
def test_a_prompt_over_the_context_length_is_too_long(get_outcome, status):
    outcomes = {message: get_outcome(PLAIN_REQUEST, status, message) for message in TOO_LONG_MESSAGES}
    assert outcomes == dict.fromkeys(TOO_LONG_MESSAGES, "too_long")


@pytest.mark.parametrize(
    ("chat_request", "status", "expected"),
    [
        (TOOL_REQUEST, 200, "unparsable"),
        (TOOL_REQUEST, 500, "unparsable"),
        (TOOL_REQUEST, 400, None),
        (PLAIN_REQUEST, 500, None),
    ],
)
def test_a_parser_error_is_unparsable_only_for_an_accepted_request_with_tools(
    get_outcome, chat_request, status, expected
):
    messages = [message for message in PARSER_MESSAGES if expected or "too long" not in message]
    outcomes = {message: get_outcome(chat_request, status, message) for message in messages}
    assert outcomes == dict.fromkeys(messages, expected)


def test_an_error_of_the_request_or_the_server_is_a_run_failure(get_outcome):
    assert {error: get_outcome(TOOL_REQUEST, *error) for error in RUN_FAILURES} == dict.fromkeys(RUN_FAILURES)


@pytest.mark.parametrize(
    "message",
    [
        'llama-server returned invalid tool call arguments for "x": unexpected end of JSON input',
        "Reached context length of 4096 tokens, but this model does not currently support "
        "mid-generation context overflow",
    ],
)
def test_a_truncated_reply_is_out_of_tokens(get_outcome, message):
    assert get_outcome(TOOL_REQUEST, 500, message) == "out_of_tokens"
