"""A private task's text, here marked SECRET, is in nothing that a run writes or prints."""

import pytest
from fake_server import ScriptedResponse
from mobile_set import GPQA, ONCE, create_stub_datasets
from project import DISABLED_PLUGIN_ARGUMENTS, Run

GPQA_TASK = "--modeleval-tasks=gpqa_diamond"
VERBOSE_OUTPUT = ("--junitxml=junit.xml", "--html=own.html", "-vv", "--showlocals", "--full-trace", "-rA")
CUSTOM_TASK = "prompt: '{text}'\nscorer: exact\n"
ROWS = [{"id": "a", "text": "SECRET question", "label": "SECRET answer"}]


def assert_no_leak(project, *runs):
    paths = [path for path in (*project.path.rglob("*"), *project.path.parent.glob("*/cache/**/*")) if path.is_file()]
    output_paths = [path for path in paths if "datasets" not in path.parts and path.suffix not in (".py", ".pyc")]
    assert [path for path in output_paths if b"SECRET" in path.read_bytes()] == []
    assert "SECRET" not in "".join(run.output for run in runs)


def script_choice(word):
    """Return a script entry that chooses the option that contains `word`."""

    def build_response(body):
        option = next(line for line in body["messages"][0]["content"].splitlines() if word in line)
        return ScriptedResponse(f"It must be {option[3:]}.\nAnswer: {option[0]}", thinking="SECRET thought")

    return build_response


def test_gpqa_stores_only_ids_letters_and_scores_when_the_gate_fails(project, server):
    create_stub_datasets(project, server)
    project.write("bench/test_own.py", "def test_it(cell, result):\n    assert not (vars(cell), vars(result))")
    server.script = {"noble": script_choice("argon"), "ATP": script_choice("mitochondrion")}
    plan_run = project.run(GPQA_TASK, "--modeleval-plan")
    recording_run = project.record_baseline(GPQA_TASK, ONCE, "-k", "test_cell")
    server.script = {"noble": script_choice("ozone"), "ATP": "SECRET and no choice"}
    run = project.run_gate(GPQA_TASK, ONCE, *VERBOSE_OUTPUT)
    run.outcome.assert_outcomes(failed=2)
    assert (recording_run.row["accuracy"], recording_run.get_sample_values("id")) == ("1.0", ["rec1", "rec2"])
    assert run.row["status"] == "drift"
    assert run.get_sample_values("reply")[0] in set("ABCD")
    assert_no_leak(project, plan_run, recording_run, run)


@pytest.mark.parametrize(
    ("response", "expected_text"),
    [
        (ScriptedResponse(status=400, error="cannot take SECRET"), "answered 400"),
        (ScriptedResponse(["SECRET", 7]), "withheld"),
    ],
)
def test_a_server_error_message_is_redacted(project, server, response, expected_text):
    create_stub_datasets(project, server)
    server.script = {"SECRET": response}
    run = project.run(GPQA_TASK, *VERBOSE_OUTPUT)
    assert expected_text in run.row["error"]
    assert_no_leak(project, run)


@pytest.mark.parametrize(
    "exception", ["ValueError(reply)", "KeyboardInterrupt", "__import__('pytest').fail.Exception(reply)"]
)
def test_an_exception_in_a_scorer_shows_no_sample(project, server, exception):
    def run_pytest(*arguments):
        arguments = "bench", *DISABLED_PLUGIN_ARGUMENTS, *VERBOSE_OUTPUT, *arguments
        return Run(project, project.pytester.runpytest_inprocess(*arguments, no_reraise_ctrlc=True))

    hook = "def pytest_modeleval_scorers():\n    return {'exactly': raise_error}"
    project.write("conftest.py", f"def raise_error(reply, label):\n    raise {exception}\n\n{hook}")
    project.write_task(CUSTOM_TASK.replace("exact", "exactly") + "private: true", ROWS)
    server.script = {"SECRET": "SECRET reply"}
    run = run_pytest()
    assert run.status in (1, 2)
    assert_no_leak(project, run, run_pytest("--modeleval-plan"))


@pytest.mark.parametrize(
    "text",
    [GPQA.partition("\n")[2], GPQA.replace("SECRET argon", ""), GPQA + 'rec3,"SECRET'],
    ids=["no-header", "empty-answer", "open-quote"],
)
def test_an_invalid_gpqa_file_is_not_quoted(project, server, text):
    create_stub_datasets(project, server)
    project.write("datasets/gpqa_diamond/gpqa_diamond.csv", text)
    run = project.run(GPQA_TASK, *VERBOSE_OUTPUT)
    assert "gpqa_diamond.csv" in run.output
    assert_no_leak(project, run)


@pytest.mark.parametrize(
    "text",
    ["SECRET,SECRET\n", "text,SECRET\na,b\n", "text,label\nSECRET,SECRET\n"],
    ids=["no-header", "no-label-column", "invalid-label"],
)
def test_an_invalid_custom_dataset_is_not_quoted(project, text):
    project.write_task("prompt: '{text}'\nscorer: number\nprivate: true", text)
    run = project.run()
    assert "dataset.csv:" in run.output
    assert_no_leak(project, run)


def test_a_baseline_from_before_a_task_became_private_is_not_quoted(project, server):
    rows = [*ROWS, ROWS[0] | {"id": "b"}]
    project.write_task(CUSTOM_TASK, rows)
    server.script = {"SECRET": "SECRET answer"}
    project.record_baseline()
    project.write_task(CUSTOM_TASK + "private: true", rows)
    run = project.run_gate()
    assert (run.status, run.extras["gate"].get("asked_again")) == (0, None)
    assert "SECRET" not in run.all_output
    project.record_baseline("--modeleval-samples=1")
    assert "SECRET" not in str(project.read_baseline())
