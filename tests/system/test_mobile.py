"""The mobile set and tool calls on real servers."""

import json
import re
import shutil

import pytest
from mobile_set import JUDGE, ONCE, PUBLISHED_CONTROLS
from real_servers import SETTINGS, SILENT_PROGRESS

from pytest_modeleval.backends.servers.install import find_program
from pytest_modeleval.backends.servers.llama_server import start_llama_server

#: SmolLM2's own template shows no tools, and the model calls one only after an example.
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
You have these tools:
{%- for tool in tools %}
{{ tool | tojson }}
{%- endfor %}
Call one as <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call><|im_end|>
{% if tools | length > 8 %}<|im_start|>user
Call logout.<|im_end|>
<|im_start|>assistant
<tool_call>
{"name": "logout", "arguments": {}}
</tool_call><|im_end|>
<|im_start|>tool
{"success": false}<|im_end|>
<|im_start|>assistant
Done.<|im_end|>
{% endif %}{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


ROUND_TRIP = """
SIDE = {"type": "object", "properties": {"side": {"enum": ["north", "south"]}}, "required": ["side"]}
TOOLS = [{"type": "function", "function": {"name": "gate_code", "description": "A gate's code.", "parameters": SIDE}}]

def test_a_call_makes_the_round_trip(model):
    south = {"id": "a", "type": "function", "function": {"name": "gate_code", "arguments": '{"side": "south"}'}}
    messages = [
        {"role": "user", "content": "What is the code of the south gate?"},
        {"role": "assistant", "content": "", "tool_calls": [south]},
        {"role": "tool", "tool_call_id": "a", "content": "The code is 1200."},
        {"role": "assistant", "content": "It is 1200."},
        {"role": "user", "content": "What is the code of the north gate?"},
    ]
    reply = model.chat(messages, tools=TOOLS, tool_choice="required", max_tokens=200)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments["side"] in ("north", "south")) == ("gate_code", True)
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "The code is 7351."}]
    assert "7351" in model.chat(messages, tools=TOOLS).text
"""


def test_each_mobile_evaluation_runs_on_llama_server_and_a_tool_call_makes_the_round_trip(
    project, weights, published, server
):
    shutil.copytree(published, project.path / "datasets")
    # A published conversation takes half a minute to process; this one has the smallest set of tools.
    turns = {"question": [[{"role": "user", "content": "Call logout."}]], "ground_truth": [["logout()"]]}
    row = {"id": "short", "involved_classes": ["TicketAPI"], "initial_config": {}, **turns}
    for directory in ("bfcl", "bfcl/possible_answer"):
        project.write_dataset(f"{directory}/BFCL_v4_multi_turn_base.json", [row])
    flags = ("-c", "8192", "--alias", "m", "--chat-template-file", str(project.write("tools.jinja", TOOL_TEMPLATE)))
    llama_server = start_llama_server(find_program("llama-server", SETTINGS, SILENT_PROGRESS), weights, flags, 120)
    try:
        project.write_candidates(
            f"- {{tag: m, backend: llama.cpp, endpoint: '{llama_server.http.url}', options: {{max_tokens: 40}}}}"
        )
        project.write("bench/test_own.py", ROUND_TRIP)
        server.judge_controls = PUBLISHED_CONTROLS | {"Expression 2": "No", "Predicted answer": "B"}
        tasks = "--modeleval-tasks=mobile"
        run = project.run(tasks, "--modeleval-model=m", "--modeleval-samples=1", ONCE, JUDGE)
    finally:
        llama_server.stop()
    run.outcome.assert_outcomes(passed=8)
    assert all(float(row["tps_p50"]) > 0 for row in run.rows)
    (conversation,) = (sample for sample in run.samples if sample["mode"] == "multi_turn")
    assert conversation["reply"].startswith('[call] logout {}\n[result] {"success": false}\n')
    assert "a window of 8192 tokens, the limit of the model or its server" in run.output
    assert "Q8_0 is above 4 bits" in run.output


def test_the_memory_estimate_is_what_llama_server_allocates_and_bfcl_needs_a_template_with_tools(
    project, weights, published
):
    run = project.run(f"--modeleval-datasets={published}", "--modeleval-tasks=bfcl:irrelevance")
    assert ["does not support tools" in run.rows[0]["error"], "do not reach" in run.rows[1]["error"]] == [True, True]
    assert run.output.count("eligible but failed to run") == 2

    log = project.path / "server.log"
    flags = ("-c", "8192", "-lv", "4", "--log-file", str(log))
    start_llama_server(find_program("llama-server", SETTINGS, SILENT_PROGRESS), weights, flags, 120).stop()
    reported = sum(map(float, re.findall(r"(?:model|KV) buffer size = +([\d.]+) MiB", log.read_text())))
    for row in run.rows:
        admission = json.loads(row["extras_json"])["admission"]
        assert (admission["weights_bytes"] + admission["cache_bytes"]) / 2**20 == pytest.approx(reported, rel=0.05)
