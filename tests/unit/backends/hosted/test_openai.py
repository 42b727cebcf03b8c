"""The `openai-compat` backend: endpoints, strict mode, and the differences of llama-server, Azure and OpenRouter."""

import pytest
from backend_models import CLOSED_SCHEMA, SCHEMA, TOOLS, make_request
from fake_server import ScriptedResponse
from protocol_frames import make_openai_chunk

from pytest_modeleval.backends.hosted.openai import OpenAiCompatBackend
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.errors import RunError


@pytest.mark.parametrize("path", ["", "/v1", "/v1/", "/v1/chat/completions"])
def test_an_endpoint_may_include_the_version_or_the_chat_path(load_model, path):
    assert load_model(OpenAiCompatBackend, path).generate_reply(make_request()).text == "yes"


def test_a_prompt_that_fits_only_without_max_tokens_is_resent_without_it(server, load_model):
    message = "This model's maximum context length is 90 tokens (30 in the messages, 64 in the completion)"
    server.get_rejection_message = lambda body: body.get("max_tokens") == 64 and message
    reply = load_model(OpenAiCompatBackend).generate_reply(make_request(max_tokens=64))
    assert (reply.text, reply.outcome) == ("yes", "ok")


def test_strict_mode_is_sent_only_if_the_schema_qualifies(server, load_model):
    nested_schema = CLOSED_SCHEMA | {"properties": {"n": {"type": "array", "items": SCHEMA}}}
    model = load_model(OpenAiCompatBackend)
    for schema in (CLOSED_SCHEMA, SCHEMA, CLOSED_SCHEMA | {"required": []}, nested_schema):
        model.generate_reply(make_request(schema=schema))
    assert [body["response_format"]["json_schema"].get("strict") for body in server.chats] == [True, None, None, None]


def test_strict_mode_is_omitted_if_rejected(server, load_model):
    server.get_rejection_message = lambda body: "strict" in str(body) and "Invalid schema for response_format 'reply'"
    model, request = load_model(OpenAiCompatBackend), make_request(schema=CLOSED_SCHEMA)
    model.generate_reply(request)
    assert server.chats[-1]["response_format"]["json_schema"] == {"name": "reply", "schema": CLOSED_SCHEMA}
    assert model.get_deviations(request).extra_settings == {}


@pytest.mark.parametrize("is_recognized", [True, False])
def test_llama_server_never_gets_tools_with_a_silently_dropped_schema(server, load_model, is_recognized):
    if is_recognized:
        server.listed[0]["owned_by"] = "llamacpp"
    else:
        message = "Cannot use response_format or json_schema with tools."
        server.get_rejection_message = lambda body: {"tools", "response_format"} <= body.keys() and message
    model = load_model(OpenAiCompatBackend)
    with pytest.raises(RunError, match="cannot combine `tools` with `schema`"):
        model.generate_reply(make_request(tools=TOOLS, schema=SCHEMA))
    model.generate_reply(make_request(schema=SCHEMA))
    assert server.chats[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_llama_server_properties_are_requested_for_the_model(server, load_model):
    server.listed[0]["owned_by"] = "llamacpp"
    model = load_model(OpenAiCompatBackend)
    model.get_runtime_state()
    model.get_max_slots(8)
    assert [path for path, _ in server.requests if "props" in path] == ["/props?model=tiny%3A1b"] * 2


@pytest.mark.parametrize(("owner", "expected"), [("llamacpp", True), ("vllm", False)])
def test_only_llama_server_allows_a_prompt_to_be_timed_again(server, load_model, owner, expected):
    server.listed[0]["owned_by"] = owner
    assert load_model(OpenAiCompatBackend).allows_retiming is expected


@pytest.mark.parametrize(
    ("path", "expected_path", "expected_header"),
    [
        ("/openai/deployments/a/?api-version=2024-10-21", "/openai/deployments/a/{}?api-version=2024-10-21", "api-key"),
        ("/openai/deployments/a/{}?api-version=2025-04-01-preview", None, "api-key"),
        ("/openai/v1/", "/openai/v1/{}", "Authorization"),
    ],
)
def test_an_azure_endpoint_gets_its_path_and_key_header(
    server, load_model, monkeypatch, path, expected_path, expected_header
):
    paths = []

    class AzureHandler(server.RequestHandlerClass):
        def do_GET(self):
            self._send_json({"data": server.listed})

        def do_POST(self):
            paths.append(self.path)
            self.path = "/v1/chat/completions"
            super().do_POST()

    server.RequestHandlerClass, server.listed = AzureHandler, [{"id": "base-model"}]
    monkeypatch.setenv("AZURE_KEY", "placeholder")
    model = load_model(OpenAiCompatBackend, path.format("chat/completions"), api_key_env="AZURE_KEY")
    assert model.generate_reply(make_request()).text == "yes"
    assert paths == [(expected_path or path).format("chat/completions")]
    assert [name for name, value in server.headers[-1].items() if value.endswith("placeholder")] == [expected_header]


@pytest.mark.parametrize(
    ("backend_name", "query", "expected"),
    [
        ("openai-compat", "api-key=abc", "password or key"),
        ("openai-compat", "api-version=abc", "password or key"),
        ("openai-compat", "api-version=2024-10-21&api-key=abc", "password or key"),
        ("ollama", "api-version=2024-10-21", "needs `backend: openai-compat`"),
    ],
)
def test_any_other_endpoint_query_is_rejected(closed_port, backend_name, query, expected):
    with pytest.raises(ValueError, match=expected):
        Candidate(tag="a", name="a", backend=backend_name, endpoint=f"http://127.0.0.1:{closed_port}?{query}")


@pytest.fixture
def openrouter_model(server, load_model, monkeypatch):
    monkeypatch.setattr("pytest_modeleval.backends.hosted.openai._OPENROUTER_HOSTS", ("127.0.0.1",))
    supported_names = ["max_tokens", "temperature", "top_p", "top_k", "seed", "reasoning", "response_format"]
    server.listed[0]["supported_parameters"] = supported_names
    return load_model(OpenAiCompatBackend)


def test_openrouter_records_only_parameters_that_one_provider_applies(server, openrouter_model):
    def route_request(body):
        if "top_k" in body and body["provider"]["require_parameters"]:
            return ScriptedResponse(status=404, error="No endpoints found that can handle the requested parameters.")
        if body["reasoning"]["effort"] == "none":
            return ScriptedResponse(
                status=400, error="Reasoning is mandatory for this endpoint and cannot be disabled."
            )
        return make_openai_chunk(fields={"provider": "DeepInfra"}, content="yes")

    server.script = {"": route_request}
    request = make_request()
    assert [openrouter_model.generate_reply(request).text for _ in range(2)] == ["yes", "yes"]
    body, deviations = server.chats[-1], openrouter_model.get_deviations(request)
    assert body["provider"] == {"require_parameters": True, "order": ["DeepInfra"], "allow_fallbacks": False}
    names = set(request.sampling)
    assert names - deviations.unsent_parameters == names & body.keys() == {"temperature", "top_p", "seed"}
    assert deviations.extra_settings == {"provider": "DeepInfra", "reasoning_effort": "minimal"}
    openrouter_model.generate_reply(make_request(schema=SCHEMA))  # no provider lists `structured_outputs`
    assert (server.chats[-1]["response_format"], server.chats[-1]["seed"]) == ({"type": "json_object"}, 42)
    with pytest.raises(RunError, match="No endpoints found"):
        openrouter_model.generate_reply(make_request(options={"top_k": 5}))


def test_openrouter_replies_from_two_providers_are_an_error(server, openrouter_model):
    providers = ("DeepInfra", "Novita")
    server.script = {name: make_openai_chunk(fields={"provider": name}, content="yes") for name in providers}
    openrouter_model.generate_reply(make_request("DeepInfra"))
    with pytest.raises(RunError, match="from both DeepInfra and Novita"):
        openrouter_model.generate_reply(make_request("Novita"))


def test_openrouter_pins_a_provider_for_each_think_value(server, openrouter_model):
    providers = {"none": "DeepInfra", "high": "Novita"}
    server.script = {
        "": lambda body: make_openai_chunk(fields={"provider": providers[body["reasoning"]["effort"]]}, content="yes")
    }
    for think in (False, "high", False, "high"):
        openrouter_model.generate_reply(make_request(think=think))
    assert [body["provider"].get("order") for body in server.chats] == [None, None, ["DeepInfra"], ["Novita"]]
