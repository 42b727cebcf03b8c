"""The order of generation and judging, the judge's settings, and an interruption between the two."""

import _thread
import json
import signal

import pytest
from project import DISABLED_PLUGIN_ARGUMENTS, Run

JUDGE = "--modeleval-judge=small:3b"
JUDGED_TASK = "prompt: '{q}'\nlabel: none\nscorer: {name: judge, rubric: R}"
TASK_NAMES = ("first", "second", "third")
VERDICT_PROMPT = '"reply"'


@pytest.fixture(autouse=True)
def _write_judged_tasks(project, server):
    for name in TASK_NAMES:
        project.write_task(JUDGED_TASK, [{"q": f"{name} sample {number}"} for number in (1, 2)], name)
    server.script = {VERDICT_PROMPT: "pass"}


@pytest.fixture
def _handle_sigint():
    """A background job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def list_loads(server):
    return [tag for event, tag in server.events if event == "load"]


def list_sample_prompts(server, tag):
    prompts = [body["messages"][-1]["content"] for body in server.chats if body["model"] == tag]
    return [prompt for prompt in prompts if " sample " in prompt]


@pytest.mark.parametrize(("judge_keys", "expected_max_tokens"), [(", options: {max_tokens: 77}", 77), ("", 512)])
def test_the_judges_own_max_tokens_applies_and_that_of_defaults_does_not(
    project, server, judge_keys, expected_max_tokens
):
    candidates = f"candidates:\n- {{tag: 'tiny:1b'}}\n- {{tag: 'small:3b'{judge_keys}}}"
    project.write("candidates.yaml", f"defaults: {{options: {{max_tokens: 5}}}}\n{candidates}")
    assert project.run(JUDGE, "--modeleval-model=tiny:1b", "--modeleval-tasks=first").status == 0
    limits = {body["options"]["num_predict"] for body in server.chats if body["model"] == "small:3b"}
    assert limits == {expected_max_tokens}


def test_a_false_skipif_string_does_not_add_model_loads(project, server):
    test = "import pytest\n@pytest.mark.skipif('False')\ndef test_cell(result): pass"
    project.write("bench/test_models.py", test)
    project.run(JUDGE).outcome.assert_outcomes(passed=3)
    assert list_loads(server) == ["tiny:1b", "small:3b"]


def test_all_cells_of_a_shared_load_are_generated_before_the_judge_loads(project, server):
    project.write_candidates("- {tag: 'tiny:1b', think: [false, true]}")
    project.write_calibration("s1")
    project.run(JUDGE).outcome.assert_outcomes(passed=8)
    assert list_loads(server) == ["tiny:1b", "small:3b"]


def test_exitfirst_generates_no_later_judged_cell_after_a_failure(project, server):
    project.write("bench/test_models.py", "def test_cell(result): assert False")
    project.run(JUDGE, "-x").outcome.assert_outcomes(failed=1)
    assert list_sample_prompts(server, "tiny:1b") == ["first sample 1", "first sample 2"]


@pytest.mark.usefixtures("_handle_sigint")
@pytest.mark.parametrize("backend_name", ["ollama", "openai-compat"])
def test_replies_verdicts_timings_and_warnings_survive_ctrl_c_during_judging(project, server, backend_name):
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: {backend_name}, endpoint: '{server.url}'}}")
    server.loaded.add("other:7b")
    server.script = {VERDICT_PROMPT: lambda body: interrupt_on_second_sample(body) or "pass"}

    def interrupt_on_second_sample(body):
        if "first sample 2" in str(body["messages"]):
            _thread.interrupt_main()

    arguments = JUDGE, "--modeleval-fresh"
    outcome = project.pytester.runpytest_inprocess(
        "bench", *DISABLED_PLUGIN_ARGUMENTS, *arguments, no_reraise_ctrlc=True
    )
    interrupted_run = Run(project, outcome)
    assert interrupted_run.status == pytest.ExitCode.INTERRUPTED
    assert len(list_sample_prompts(server, "tiny:1b")) == 6
    server.script = {VERDICT_PROMPT: "pass"}
    server.loaded.clear()
    server.requests.clear()

    run = project.run(*interrupted_run.find_command("--modeleval-resume")[1:])

    assert (run.status, run.get_sample_values("score")) == (0, [1] * 6)
    assert list_sample_prompts(server, "tiny:1b") == []
    assert "first sample 1" not in str(list_sample_prompts(server, "small:3b"))
    assert all(run.get_sample_values("e2e_ms"))
    if backend_name == "ollama":
        assert all("other:7b" in str(json.loads(row["extras_json"])["notes"]) for row in run.rows)
