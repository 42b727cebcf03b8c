"""Which parameters are sent after a server has rejected some, also for alternating and concurrent requests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from backend_models import make_request
from fake_server import ScriptedResponse

from pytest_modeleval.backends.hosted.anthropic import AnthropicBackend
from pytest_modeleval.backends.hosted.openai import OpenAiCompatBackend
from pytest_modeleval.backends.hosted.parameter_fallback import ParameterFallback
from pytest_modeleval.backends.http.errors import ServerError, make_http_error
from pytest_modeleval.core.chat import Reply

EFFORT_ERROR = "Unsupported value: 'reasoning_effort' does not support '{}' with this model."
ENCODINGS = {"top_k": [{"top_k": 40}], "max_tokens": [{"max_tokens": 64}, {"max_completion_tokens": 64}]}


def reject_parameters(server, *names):
    server.get_rejection_message = lambda body: next(
        (f"Unknown parameter: '{name}'." for name in names if name in body), None
    )


def accept_efforts(server, efforts, *, accepts_template_kwargs=False):
    def get_rejection_message(body):
        if "chat_template_kwargs" in body and not accepts_template_kwargs:
            return "Unknown parameter: 'chat_template_kwargs'."
        effort = body.get("reasoning_effort")
        return effort and effort not in efforts and EFFORT_ERROR.format(effort)

    server.get_rejection_message = get_rejection_message


def make_rejection(message):
    return make_http_error("http://127.0.0.1", 400, message)


@pytest.mark.parametrize(
    ("efforts", "accepts_template_kwargs", "expected"),
    [(("minimal", "low"), False, "minimal"), (("low",), False, "low"), (("low",), True, None)],
)
def test_a_rejected_effort_of_none_falls_back_to_the_lowest(
    server, load_model, efforts, accepts_template_kwargs, expected
):
    accept_efforts(server, efforts, accepts_template_kwargs=accepts_template_kwargs)
    model, request = load_model(OpenAiCompatBackend), make_request()
    model.generate_reply(request)
    deviations = model.get_deviations(request)
    assert server.chats[-1].get("reasoning_effort") == deviations.extra_settings.get("reasoning_effort") == expected
    assert ("think" in deviations.unsent_parameters) == bool(expected)


@pytest.mark.parametrize(("backend_class", "expected_count"), [(OpenAiCompatBackend, 4), (AnthropicBackend, 2)])
def test_a_server_without_reasoning_is_sent_no_effort_level(server, load_model, backend_class, expected_count):
    reject_parameters(server, "reasoning_effort", "chat_template_kwargs", "thinking")
    load_model(backend_class).generate_reply(make_request())
    assert len(server.chats) == expected_count


def test_an_error_that_names_no_parameter_omits_only_nonstandard_ones(server, load_model):
    server.get_rejection_message = lambda body: "top_k" in body and "Bad request"
    model, request = load_model(OpenAiCompatBackend), make_request()
    model.generate_reply(request)
    body = server.chats[-1]
    assert ("top_k" in body, body["temperature"], body["seed"]) == (False, 0, 42)
    assert {"top_k", "temperature", "seed"} & model.get_deviations(request).unsent_parameters == {"top_k"}


def test_a_rejection_inside_the_stream_has_a_fallback_too(server, load_model):
    server.script = {"": lambda body: ScriptedResponse("", error="`top_p` must be < 1.0") if "top_p" in body else "yes"}
    assert load_model(OpenAiCompatBackend).generate_reply(make_request()).text == "yes"


def test_alternating_think_values_have_separate_fallbacks(server, load_model):
    accept_efforts(server, ("low", "high"))
    model = load_model(OpenAiCompatBackend, think="low")
    requests = [make_request(think=False), make_request(think="high")]
    for request in requests:
        model.generate_reply(request)
    server.requests.clear()
    for request in requests:
        model.generate_reply(request)
    assert [body["reasoning_effort"] for body in server.chats] == ["low", "high"]
    assert ["think" in model.get_deviations(request).unsent_parameters for request in requests] == [True, False]


@pytest.mark.parametrize(
    ("fields", "rejected_names"),
    [({"options": {"top_k": 5}}, ["top_k"]), ({"think": True}, ["chat_template_kwargs", "reasoning_effort"])],
)
def test_a_parameter_omitted_for_one_request_is_still_required_by_another(server, load_model, fields, rejected_names):
    reject_parameters(server, *rejected_names)
    model = load_model(OpenAiCompatBackend)
    for _ in range(2):
        assert model.generate_reply(make_request()).text == "yes"
        with pytest.raises(ServerError, match=f"Unknown parameter: '{rejected_names[-1]}'"):
            model.generate_reply(make_request(**fields))


def test_concurrent_rejections_of_one_encoding_count_once():
    thread_count = 16
    fallback = ParameterFallback({"max_tokens"}, {"top_k"}, {})
    all_sent, one_accepted = threading.Barrier(thread_count), threading.Event()

    def send_body(body):
        if "max_tokens" not in body:
            return Reply("yes")
        # Half of the rejections arrive before any reply, and the others after the first reply.
        if all_sent.wait(30) >= thread_count // 2:
            assert one_accepted.wait(30)
        raise make_rejection("Unknown parameter: 'max_tokens'.")

    def send_request(_):
        reply = fallback.send_request(ENCODINGS, send_body)
        one_accepted.set()
        return reply.text

    with ThreadPoolExecutor(thread_count) as executor:
        assert list(executor.map(send_request, range(thread_count))) == ["yes"] * thread_count
    assert fallback.select_encodings(ENCODINGS) == {"top_k": {"top_k": 40}, "max_tokens": {"max_completion_tokens": 64}}


def test_a_failing_request_does_not_change_the_parameters_of_another():
    fallback = ParameterFallback({"max_tokens"}, {"top_k"}, {})
    accepted_bodies = []

    def send_valid_body(body):
        if "max_tokens" in body:
            raise make_rejection("Unknown parameter: 'max_tokens'.")
        accepted_bodies.append(body)
        return Reply()

    def send_invalid_body(body):
        if "top_k" not in body and not accepted_bodies:  # another request runs while this one tries a fallback
            fallback.send_request(ENCODINGS, send_valid_body)
        raise make_rejection("Bad request")

    with pytest.raises(ServerError):
        fallback.send_request(ENCODINGS, send_invalid_body)
    assert accepted_bodies == [{"top_k": 40, "max_completion_tokens": 64}]
    assert fallback.select_encodings(ENCODINGS) == {"top_k": {"top_k": 40}, "max_tokens": {"max_completion_tokens": 64}}
