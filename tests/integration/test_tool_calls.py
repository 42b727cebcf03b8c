"""Tool calls through the `model` fixture."""

from backend_candidates import HTTP_BACKENDS, write_backend_candidates
from fake_server import ScriptedResponse

TOOL_TEST = """
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]

def test_round_trip(model):
    messages = [{"role": "user", "content": "question"}]
    reply = model.chat(messages, tools=TOOLS)
    assert reply.outcome == "ok" and reply.ttft_ms
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("weather", {})]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "rain"}
    assert model.chat([*messages, reply.message, result], tools=TOOLS).text == "wet"
"""


def test_tool_calls_and_results_are_sent_back_in_each_protocol(project, server):
    write_backend_candidates(project, server, HTTP_BACKENDS)
    project.write("bench/test_models.py", TOOL_TEST)
    calls = [("weather", '{"city": "Oslo"}'), ("weather", "{}")]
    server.script = {"question": ScriptedResponse("", calls=calls), "rain": "wet"}
    project.run().outcome.assert_outcomes(passed=4)

    def list_second_turns(path):
        return [body for body in server.get_request_bodies(path) if len(body["messages"]) == 3]

    def list_arguments(path):
        return [body["messages"][1]["tool_calls"][0]["function"]["arguments"] for body in list_second_turns(path)]

    assert list_arguments("/api/chat") == [{"city": "Oslo"}]
    assert list_arguments("/v1/chat/completions") == ['{"city": "Oslo"}'] * 2
    (body,) = list_second_turns("/v1/messages")
    assert [tool["input_schema"] for tool in body["tools"]] == [{"type": "object"}]
    assert body["messages"][1]["content"][0]["input"] == {"city": "Oslo"}
