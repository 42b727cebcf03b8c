"""The `judge` scorer and --modeleval-judge."""

import json

import pytest
from fake_server import ScriptedResponse

ROWS = [{"id": "a", "q": "s1", "label": "yes"}, {"id": "b", "q": "s2", "label": "no"}]
JUDGED_TASK = "prompt: 'Q: {q}'\nscorer: {name: judge, rubric: 'Pass a {kind} reply.'}\n"
JUDGE_OPTION = "--modeleval-judge=small:3b"


def test_the_judge_grades_after_the_model_is_unloaded(project, server):
    project.write_task(JUDGED_TASK, [{"q": f"s{index}", "label": "ref"} for index in range(4)])
    ambiguous_then_clear = iter(["It does not pass.", "Well.\nVerdict: **PASS**"])
    server.script = {
        '"reply": "r0"': '{"reason": "kind", "verdict": "pass"}',
        '"reply": "r1"': '{"reason": "it would pass if kind", "verdict": "fail"}',
        '"reply": "r2"': lambda _: next(ambiguous_then_clear),
        **{f"s{index}": f"r{index}" for index in range(3)},
        "s3": "",
    }
    run = project.run(JUDGE_OPTION)
    assert (run.get_sample_values("score"), run.get_sample_values("details")[0]) == ([1, 0, 1, 0], {"reason": "kind"})
    assert server.events == [(event, tag) for tag in ("tiny:1b", "small:3b") for event in ("load", "unload")]
    assert (run.extras["judge"], run.extras["judge_digest"]) == ("small:3b", "d-small:3b")
    system, case = (message["content"] for message in server.chats[7]["messages"])
    assert "Pass a {kind} reply." in system
    assert json.loads(case) == {"prompt": "Q: s0", "reference": ["ref"], "reply": "r0"}


@pytest.mark.parametrize(
    "judge_response",
    ["PASS or FAIL", ScriptedResponse('{"verdict": "pass"}', reason="length"), ScriptedResponse(status=400, error="x")],
)
def test_a_missing_verdict_is_an_error_not_a_score_of_0(project, server, judge_response):
    project.write_task(JUDGED_TASK + "label: none", [{"q": "s1"}])
    server.script = {'"reply"': judge_response}
    run = project.run(JUDGE_OPTION)
    assert (run.row["status"], run.row["accuracy"], run.get_sample_values("reply")) == ("error", "", ["ok"])
    assert "the judge" in run.row["error"]


def test_after_the_judge_rejects_the_key_later_models_get_no_requests(project, server):
    project.write_task(JUDGED_TASK, ROWS)
    server.installed["next:1b"] = {}
    project.write_candidates("- tag: tiny:1b\n- tag: next:1b")
    server.script = {'"reply"': ScriptedResponse(status=401, error="who?")}
    assert ["no key was sent" in row["error"] for row in project.run(JUDGE_OPTION).rows] == [True, True]
    assert len(server.chats) == 6


def test_no_request_is_sent_if_the_judge_does_not_exist(project, server):
    project.write_task(JUDGED_TASK, ROWS)
    assert "the judge: " in project.run("--modeleval-judge=mistyped").row["error"]
    assert server.chats == []


def test_a_model_finishes_all_its_cells_before_the_judge_is_loaded(project, server):
    project.write_task(JUDGED_TASK + "modes: {a: {}, b: {}}", ROWS, name="first")
    project.write_task("prompt: '{text}'\nscorer: exact", [{"text": "t", "label": "ok"}], name="last")
    server.script = {'"reply"': "pass"}
    assert [row["accuracy"] for row in project.run(JUDGE_OPTION).rows] == ["1.0"] * 3
    assert [tag for event, tag in server.events if event == "load"] == ["tiny:1b", "small:3b"]


def test_a_judge_that_fails_a_control_case_gives_no_score(project, server):
    project.write_task(JUDGED_TASK, ROWS)
    server.judge_controls = {'"reply"': '{"reason": "fine", "verdict": "pass"}'}
    row = project.run(JUDGE_OPTION).row
    assert row["accuracy"] == ""
    assert "misgraded 'A bicycle.'" in row["error"]


def test_the_recheck_reloads_the_model_after_the_judge(project, server):
    project.write_task(JUDGED_TASK, ROWS)
    server.script = {'"reply": "ok"': "pass", '"reply"': "fail"}
    project.record_baseline(JUDGE_OPTION)
    server.script["s1"] = "worse"
    run = project.run_gate(JUDGE_OPTION)
    assert run.row["status"] == "drift"
    assert (run.get_sample_values("score"), run.get_sample_values("isolated")) == ([0, 1], [True, False])
    assert [tag for event, tag in server.events[4:] if event == "load"] == ["tiny:1b", "small:3b"] * 2
    assert [event for event, _ in server.events] == ["load", "unload"] * 6


def test_a_cloud_judge_needs_the_command_line_option_and_is_not_evaluated(project, server):
    project.write_candidates("- {tag: 'tiny:1b'}\n- {tag: 'small:3b', cloud: true}")
    project.write("pytest.ini", "[pytest]\nmodeleval_judge = small:3b")
    project.write_task(JUDGED_TASK, ROWS)
    server.script = {'"reply"': "pass"}
    assert f"pass {JUDGE_OPTION}" in project.run().output
    assert server.requests == []
    assert project.run(JUDGE_OPTION).row["accuracy"] == "1.0"
