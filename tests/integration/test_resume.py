"""--modeleval-resume: which cells run again, and which changes are rejected."""

import json

import pytest
from fake_server import FakeServer, ScriptedResponse
from project import DISABLED_PLUGIN_ARGUMENTS, Run, read_csv

SERVER_ERROR = ScriptedResponse(status=400, error='it "failed"\nover two lines')
RECORD_ARGUMENTS = ("--modeleval-baseline=baseline", "--modeleval-update-baseline")


@pytest.fixture(autouse=True)
def _write_three_cells(project, server):
    """Write three cells, of which the German one fails until `fix_server` is called."""
    project.write_calibration("e1", "e2")
    project.write_calibration("d1", "d2", language="de")
    project.write_calibration("f1", language="fr")
    server.script = {"d2": SERVER_ERROR, "": "yes"}


def fix_server(server):
    server.script = {"": "yes"}
    server.requests.clear()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def run_pytest(project, *arguments, **options):
    """Run pytest without the test path that `project.run` adds."""
    return Run(project, project.pytester.runpytest_inprocess(*arguments, *DISABLED_PLUGIN_ARGUMENTS, **options))


def resume_run(project, run, *arguments):
    return run_pytest(project, f"--modeleval-resume={run.directory}", *arguments)


def filter_requested(server, *texts):
    return [text for text in texts if any(f"Text: {text}\n" in prompt for prompt in server.prompts)]


@pytest.mark.parametrize("uses_printed_command", [True, False], ids=["printed command", "option alone, on a worker"])
def test_resume_runs_the_unfinished_cells_and_reports_the_complete_run(project, server, uses_printed_command):
    project.write("bench/test_ids.py", "def test_ids(result): assert [row.id for row in result.samples] != ['f1']")
    project.write("test_unselected.py", "def test_unselected(): pass")
    project.write("all.csv", "")
    first = project.run("--modeleval-csv=all.csv", "--modeleval-samples=2", "-k", "not unknown")
    first_rows = first.rows
    run_id = json.loads((first.directory / "run.json").read_text())["run_id"]
    fix_server(server)

    if uses_printed_command:
        run = run_pytest(project, *first.find_command("--modeleval-resume"), "--modeleval-timeout=50")
    else:
        run = resume_run(project, first, "--modeleval-timeout=50", "-n", "1")

    run.outcome.assert_outcomes(passed=5, failed=1)
    assert (run.directory, filter_requested(server, "e1", "e2", "d2", "f1")) == (first.directory, ["d2"])
    assert run.rows[:2] == [first_rows[0], first_rows[2]]
    assert [(row["language"], row["accuracy"]) for row in run.rows] == [("en", "1.0"), ("fr", "1.0"), ("de", "1.0")]
    assert run.get_sample_values("id") == ["e1", "e2", "f1", "d1", "d2"]
    assert read_csv(project.path / "all.csv") == run.rows
    metadata = json.loads((run.directory / "run.json").read_text())
    assert (metadata["run_id"], metadata["exit_status"]) == (run_id, 1)
    assert "--modeleval-resume" not in run.output


def test_killed_run_loses_only_partially_written_records(project, server):
    project.write(
        "conftest.py",
        """
        import os, signal

        def pytest_runtest_setup(item):
            if "[fr]" in item.name and not item.config.getoption("modeleval_resume"):
                os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    first = project.run_in_subprocess("--modeleval-csv=all.csv")
    for path, end in ((first.directory / "results.csv", b"over two"), (project.path / "all.csv", b"1.0")):
        path.write_bytes(path.read_bytes().partition(end)[0])
    with (first.directory / "samples.jsonl").open("ab") as file:
        file.write('{"reply": "é'.encode()[:-1])
    fix_server(server)

    run = resume_run(project, first)

    assert (run.status, filter_requested(server, "e1", "d2", "f1")) == (0, ["d2", "f1"])
    assert run.get_sample_values("id") == ["e1", "e2", "d1", "d2", "f1"]
    assert [row["language"] for row in run.rows] == ["en", "de", "fr"]
    assert read_csv(project.path / "all.csv") == run.rows


def test_keyboard_interrupt_prints_the_resume_command_and_reports_no_failed_tests(project, server):
    fix_server(server)
    project.write("conftest.py", "def pytest_runtest_setup(item):\n if '[de]' in item.name: raise KeyboardInterrupt")
    run = run_pytest(project, "bench", "-k", "cal", no_reraise_ctrlc=True)
    assert run.find_command("resume") == ["bench", "-k", "cal", f"--modeleval-resume=results/{run.directory.name}"]
    assert "Other tests" not in run.all_output
    assert "interrupted" in run.summary


@pytest.mark.parametrize(
    ("arguments", "ini", "message"),
    [
        (("--modeleval-samples=1",), "", "--modeleval-samples was 2, and is 1"),
        (("--modeleval-repeats=2",), "", "--modeleval-repeats was not set, and is 2"),
        (("-k", "[de]"), "", "the selection was bench, and is bench -k [de]"),
        ((), "modeleval_repeats = 2\nmodeleval_fresh = true", "--modeleval-fresh was not set, and is set"),
    ],
)
def test_conflicting_argument_is_rejected_with_a_working_command(project, server, arguments, ini, message):
    first = project.run("--modeleval-samples=2")
    first_files = read_files(first.directory)
    fix_server(server)
    project.write("pytest.ini", f"[pytest]\n{ini}")
    rejected = resume_run(project, first, *arguments)
    assert message in rejected.output
    assert (rejected.status, read_files(first.directory), server.requests) == (4, first_files, [])
    run = run_pytest(project, *rejected.find_command("--modeleval-resume"))
    assert (run.status, run.directory, len(run.samples)) == (0, first.directory, 5)


SCORER_HOOK = "def pytest_modeleval_scorers():\n    return {{'mine': lambda reply, label: reply {} label}}"
TASK = "prompt: '{q}'\nlabel: a\nscorer: mine\n"


def test_changed_files_are_rejected(project, server, subtests):
    project.write("conftest.py", SCORER_HOOK.format("=="))
    project.write_task(TASK, [{"q": "Well", "a": "yes"}])
    first = project.run()
    first_files = read_files(first.directory)
    fix_server(server)
    calibration = (project.path / "datasets/calibration/dataset.jsonl").read_text()
    changes = [
        ("candidates.yaml changed in tiny:1b", "candidates.yaml", "candidates: [{tag: 'tiny:1b', num_ctx: 2048}]"),
        ("the data of [tiny:1b][calibration]", "datasets/calibration/dataset.jsonl", calibration.replace("e2", "e3")),
        ("other cells", "datasets/calibration/dataset.it.jsonl", calibration),
        ("the prompt of [tiny:1b][own]", "datasets/own/task.yaml", TASK.replace("}", "}?")),
        ("the prompt of", "datasets/own/task.yaml", TASK + "max_tokens: 3"),
        ("the scorer of", "conftest.py", SCORER_HOOK.format("is not")),
        ("the scorer of", "conftest.py", SCORER_HOOK.format("is not"), "-n", "1"),
    ]
    for message, name, text, *arguments in changes:
        path = project.path / name
        original_text = path.read_text() if path.exists() else None
        path.write_text(text)
        with subtests.test(message, arguments=arguments):
            rejected = resume_run(project, first, *arguments)
            assert (rejected.status != 0, message in rejected.output) == (True, True)
            assert (read_files(first.directory), server.requests) == (first_files, [])
        if original_text is None:
            path.unlink()
        else:
            path.write_text(original_text)


def test_comments_and_the_data_of_an_unfinished_cell_may_change(project):
    first = project.run()
    project.write_candidates("- {tag: 'tiny:1b'}  # a comment")
    project.write_calibration("d1", "d3", language="de")
    assert resume_run(project, first).status == 0


def test_directory_that_cannot_be_resumed_is_rejected(project):
    first = project.run()
    assert "remove --modeleval-output" in resume_run(project, first, "--modeleval-output=new").output
    assert "is not a run directory" in project.run("--modeleval-resume=bench").output
    path = first.directory / "run.json"
    metadata = json.loads(path.read_text())
    del metadata["run_id"]
    path.write_text(json.dumps(metadata))
    assert "a version that cannot resume" in resume_run(project, first).output


def test_run_in_progress_is_rejected(project):
    project.write(
        "bench/test_models.py",
        """
        import pytest

        def test_cell(result, request, capsys):
            (directory,) = request.config.rootpath.glob("results/*")
            assert pytest.main(["bench", f"--modeleval-resume={directory}"]) == 4
            assert "this run is still in progress" in capsys.readouterr().err
        """,
    )
    project.run("-k", "[en]").outcome.assert_outcomes(passed=1)


def test_changed_weights_make_the_remaining_cells_errors_and_record_nothing(project, server):
    first = project.run("-x", *RECORD_ARGUMENTS)
    fix_server(server)
    server.installed["tiny:1b"] = {"digest": "new"}
    run = resume_run(project, first)
    run.outcome.assert_outcomes(passed=1, errors=2)
    assert [row["accuracy"] for row in run.rows] == ["1.0", "", ""]
    assert "the digest was d-tiny:1b, and is new" in run.rows[2]["error"]
    assert (list(project.read_baseline()), filter_requested(server, "f1")) == (["calibration.default.en.jsonl"], [])


def test_cell_with_a_missing_baseline_file_is_recorded_again(project, server):
    first = project.run(*RECORD_ARGUMENTS)
    next(project.path.glob("baseline/*/*.en.jsonl")).unlink()
    fix_server(server)
    assert (resume_run(project, first).status, len(project.read_baseline())) == (0, 3)


def test_drift_before_the_interruption_still_fails_with_the_same_commands(project, server):
    fix_server(server)
    project.record_baseline()
    server.installed["tiny:1b"] = {"digest": "new"}
    server.set_correct_samples("d1", "d2", "f1")
    first = project.run_gate("-x")
    assert "--modeleval-tolerance was" in resume_run(project, first, "--modeleval-tolerance=0.5").output
    run = resume_run(project, first)
    run.outcome.assert_outcomes(passed=2, failed=1)
    assert run.find_command("--modeleval-update-baseline") == first.find_command("--modeleval-update-baseline")


def test_cell_with_a_reverted_baseline_file_is_recorded_again(project, server):
    project.run(*RECORD_ARGUMENTS)
    path = project.path / "baseline/tiny@1b/calibration.default.en.jsonl"
    old_text = path.read_text()
    server.installed["tiny:1b"] = {"digest": "new"}
    first = project.run(*RECORD_ARGUMENTS)
    path.write_text(old_text)
    fix_server(server)
    assert run_pytest(project, *first.find_command("--modeleval-resume")).status == 0
    assert '"digest": "new"' in path.read_text()


def test_run_resumes_on_a_subset_of_its_endpoints_and_reuses_no_timing_of_another(project, server, request):
    other_server = FakeServer()
    request.addfinalizer(other_server.stop)
    other_server.script = {"": "yes"}
    first = project.run("--modeleval-backend=openai-compat", f"--modeleval-endpoint={server.url},{other_server.url}")
    run = resume_run(project, first, f"--modeleval-endpoint={other_server.url}")
    assert (run.status, filter_requested(other_server, "e1", "d1", "d2")) == (0, ["d1", "d2"])
