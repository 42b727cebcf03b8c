"""The judged mobile tasks: Omniscience and MATH-500."""

import pytest
from fake_server import ScriptedResponse
from mobile_set import (
    GPQA_TASK,
    JUDGE,
    MATH_TASK,
    MODEL_INFO,
    OMNISCIENCE_TASK,
    ONCE,
    create_stub_datasets,
    get_extras,
    get_table_row,
    script_fact_replies,
    share_math_worker,
)
from project import ROOT


@pytest.fixture(autouse=True)
def _prepare_stubs(project, server, monkeypatch):
    create_stub_datasets(project, server)
    share_math_worker(monkeypatch)


def test_omniscience_runs_one_repeat_and_averages_its_two_rates(project, server):
    create_stub_datasets(project, server, fact_count=6)
    script_fact_replies(
        server, "right", "wrong", "near", "I don't know.", ScriptedResponse("right", reason="length"), ""
    )
    run = project.run(OMNISCIENCE_TASK, JUDGE, "--modeleval-repeats=3", "--modeleval-num-ctx=16384")
    assert float(run.row["accuracy"]) == pytest.approx((1 / 6 + 1 - 3 / 5) / 2, abs=1e-6)
    assert [run.extras[key] for key in ("correct", "incorrect", "partial_answer", "not_attempted")] == [1, 3, 1, 1]
    assert server.chats[1]["messages"][0] == {"role": "system", "content": "You know Nature, above all Birds."}
    assert "Grade <right> against None: Fact 0?" in server.prompts
    assert server.chats[-1]["options"]["num_ctx"] > 16384
    assert "judge_prompt.txt is not the published prompt" in run.extras["departures"]


def test_the_gate_compares_omniscience_by_its_own_formula(project, server):
    script_fact_replies(server, "right", "right", "I don't know.", "wrong")
    project.record_baseline(OMNISCIENCE_TASK, JUDGE)
    assert project.run_gate(OMNISCIENCE_TASK, JUDGE, "--modeleval-samples=2").status == 0
    script_fact_replies(
        server, "right", "right", "right", "wrong"
    )  # more correct answers, but a higher hallucination rate
    run = project.run_gate(OMNISCIENCE_TASK, JUDGE)
    gate = run.extras["gate"]
    assert (gate["verdict"], gate["old"], gate["new"], gate["asked_again"]) == ("drift", 0.5, 0.375, 1)
    assert run.row["accuracy"] == "0.375"


def test_a_released_baseline_with_a_private_cell_and_omniscience_still_gates(project, server):
    script_fact_replies(server, "right", "right", "near", "wrong")
    server.script["SECRET"] = "Answer: C"
    baseline = f"--modeleval-baseline={ROOT / 'tests/compatibility/stored/mobile-baseline-1'}"
    run = project.run(
        f"{GPQA_TASK},omniscience", JUDGE, ONCE, baseline, "--modeleval-gate=drift", "--modeleval-tolerance=0"
    )
    assert (run.status, [extras["gate"]["verdict"] for extras in get_extras(run).values()]) == (0, ["held", "held"])
    assert "reworded" not in run.output  # the order of the options is unchanged


def test_without_a_judge_omniscience_does_not_start(project, server):
    run = project.run(OMNISCIENCE_TASK)
    assert ("omniscience needs a judge" in run.output, run.directory, server.requests) == (True, None, [])


def test_an_unparsable_verdict_is_retried_once_and_a_judge_must_pass_the_controls(project, server):
    server.judge_controls |= {"Fact 0?\n\nReply with one letter": "A", "<vague>": "Hard to say."}
    script_fact_replies(server, "vague", "vague", "right", "right")
    run = project.run(OMNISCIENCE_TASK, JUDGE)
    assert (run.row["accuracy"], run.get_sample_values("score")) == ("", [1, None, None, None])
    assert "sample 1: the judge gave no verdict, twice" in run.row["error"]
    server.judge_controls = {"Grade": "A"}
    assert "misgraded 'Madrid'" in project.run(OMNISCIENCE_TASK, JUDGE, "--modeleval-fresh").row["error"]


def test_the_judge_grades_only_what_the_symbolic_check_cannot_decide(project, server):
    server.script = {"equal to": "Yes", "sum": r"\boxed{8}", "angle": r"\boxed{90°}"}
    run = project.run(MATH_TASK, JUDGE)
    assert (run.row["accuracy"], run.extras["judged_equal"]) == ("0.5", 5)
    assert [prompt for prompt in server.prompts if "equal to" in prompt][2:] == [r"Is 90^\circ equal to 90°?"]


def test_an_unknown_judge_stops_the_set_and_the_model_stays_eligible(project, server):
    server.installed["tiny:1b"], server.model_info = {"size": 10**9}, MODEL_INFO
    run = project.run(f"{GPQA_TASK},omniscience", "--modeleval-judge=mistyped")
    run.outcome.assert_outcomes(errors=2)
    assert (server.chats, get_table_row(run, "tiny:1b", "Eligibility")[:-3]) == ([], ["eligible"])
