"""Loop detection, which closes the connection when an extraction repeats itself."""

import json

import pytest
from fake_server import ScriptedResponse

ENTITY = '{"name": "Ada", "type": "person"}'
LOOP_CHUNKS = ['{"entities": [', *[ENTITY + ", "] * 40]
UNTIMED = "--modeleval-latency-samples=0"


@pytest.fixture(autouse=True)
def _script_looping_replies(project, server):
    rows = [{"id": text, "text": text, "entities": [json.loads(ENTITY)]} for text in ("s1", "s2")]
    project.write_dataset("entity_extraction/dataset.jsonl", rows)
    server.script = {"": ScriptedResponse(LOOP_CHUNKS, reason="length")}


def test_only_an_untimed_reply_is_truncated_and_a_task_without_loop_detection_does_not_reuse_it(project, server):
    run = project.run("--modeleval-latency-samples=1")
    assert (run.get_sample_values("outcome"), run.get_sample_values("score")) == (["out_of_tokens", "looped"], [0, 0])
    assert [len(reply) < 500 for reply in run.get_sample_values("reply")] == [False, True]
    assert project.run(UNTIMED).get_sample_values("reused") == [True, True]

    system_prompt, user_prompt = (message["content"] for message in server.chats[-1]["messages"])
    same_prompts = {"system": system_prompt, "prompt": user_prompt.replace("s2", "{text}")}
    definition = json.dumps(same_prompts | {"json_mode": True, "scorer": "contains"})
    project.write_task(definition, [{"text": text, "label": "Ada"} for text in ("s1", "s2")])
    assert project.run(UNTIMED, "--modeleval-tasks=own").get_sample_values("reused") == [True, False]


def test_a_reply_is_read_to_the_end_if_sampling_can_leave_the_loop(project):
    options = {"temperature": 0.5, "repeat_penalty": 1.1, "frequency_penalty": 0.1}
    entries = [f"- {{tag: 'tiny:1b', name: {name}, options: {{{name}: {value}}}}}" for name, value in options.items()]
    project.write_candidates("\n".join(entries))
    assert project.run(UNTIMED).get_sample_values("outcome") == ["out_of_tokens"] * 6


def test_a_loop_that_ends_does_not_fail_the_gate(project, server):
    server.script = {"": ScriptedResponse([*LOOP_CHUNKS, ENTITY + "]}"])}
    assert project.record_baseline().row["accuracy"] == "1.0"
    run = project.run_gate(UNTIMED, "--modeleval-fresh")
    assert (run.status, run.row["accuracy"], run.extras["gate"]["asked_again"]) == (0, "1.0", 2)
