"""The gate fails if the baseline is missing or stale, or if a cell is not checked against it."""

import shlex
import shutil
import subprocess

import pytest
from gate_project import SAMPLE_IDS, record_calibration, run_pytest


def test_missing_baseline_fails_before_any_request(project, server):
    project.write_calibration("s0")
    runs = [project.run_gate("-k", "[en]", *xdist_arguments) for xdist_arguments in ((), ("-n", "1"))]
    assert all(run.status != 0 for run in runs)
    assert server.requests == []
    for run in runs:
        shutil.rmtree(project.path / "baseline", ignore_errors=True)
        run_pytest(project, run.find_command("update-baseline")).assert_outcomes(passed=1)
        assert project.run_gate().status == 0


@pytest.mark.parametrize(
    ("change_dataset", "message"),
    [
        (lambda project: project.write_calibration("s0", language="de"), "the cell is not in the baseline"),
        (lambda project: project.write_calibration(*SAMPLE_IDS[:-1]), "1 recorded sample was deleted (s9)"),
        (
            lambda project: project.write_dataset(
                "calibration/dataset.jsonl",
                [
                    {"id": name, "text": name, "classes": ["yes", "no"], "label": "no" if name == "s9" else "yes"}
                    for name in SAMPLE_IDS
                ],
            ),
            "1 recorded sample was changed (s9)",
        ),
    ],
)
def test_stale_baseline_fails_with_the_command_that_fixes_it(project, server, change_dataset, message):
    record_calibration(project, server)
    change_dataset(project)
    run = project.run_gate("--modeleval-samples=2")
    assert (run.status, message in run.output) == (1, True)
    assert run_pytest(project, run.find_command("update-baseline")).ret == 0
    run = project.run_gate()
    assert (run.status, "not in the baseline" in run.summary) == (0, False)


def record_four_cells(project, server):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    project.write_calibration("s0", language="de")
    record_calibration(project, server, ["s0"], ["s0"])


def test_unselected_cells_do_not_fail_the_run(project, server):
    record_four_cells(project, server)
    for selection in ("-k=[tiny:1b] and [en]", "--modeleval-model=tiny:1b", "--modeleval-languages=en"):
        assert project.run_gate(selection).status == 0


@pytest.mark.parametrize("deleted", ["model", "language"])
def test_deleted_cells_fail_the_run_until_the_printed_command_removes_them(project, server, deleted):
    record_four_cells(project, server)
    if deleted == "model":
        project.write_candidates("- tag: tiny:1b")
    else:
        (project.path / "datasets/calibration/dataset.de.jsonl").unlink()
    commands = set()
    for xdist_arguments in ((), ("-n", "1")):
        run = project.run_gate(*xdist_arguments)
        assert (run.status, "The baseline contains 2 cells" in run.summary) == (1, True)
        commands.add(next(line for line in run.output.splitlines() if line.startswith("  rm ")))
    (command,) = commands
    subprocess.run(shlex.split(command), check=True)
    assert project.run_gate().status == 0


def test_model_recorded_from_the_command_line_is_not_reported_as_deleted(project, server):
    record_calibration(project, server)
    project.record_baseline("--modeleval-model=small:3b")
    assert project.run_gate().status == 0


@pytest.mark.parametrize(
    "failure", ["missing model", "load error", "skip mark", "xfail mark", "no assert", "stops early"]
)
def test_unchecked_cell_fails_the_gate(project, server, failure):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    record_calibration(project, server)
    mark = "import pytest\ndef pytest_collection_modifyitems(items): items[1].add_marker(pytest.mark.{})"
    if failure == "missing model":
        del server.installed["small:3b"]
    elif failure == "load error":
        server.unloadable.add("small:3b")
    elif failure == "skip mark":
        project.write("conftest.py", mark.format("skip"))
    elif failure == "xfail mark":
        server.unloadable.add("small:3b")
        project.write("conftest.py", mark.format("xfail"))
    elif failure == "no assert":
        project.write("bench/test_models.py", "def test_cell(result): pass")
        server.set_correct_samples()
    else:
        project.write("bench/test_models.py", "import pytest\ndef test_cell(result): pytest.exit('enough', 0)")
    run = project.run_gate()
    assert (run.status, run.summary[:13]) == (1, "**Gate failed")


@pytest.mark.parametrize("xdist_arguments", [(), ("-n", "1")])
def test_gate_that_compares_no_cell_fails(project, server, xdist_arguments):
    record_calibration(project, server)
    project.write("bench/test_models.py", "import pytest\npytest.importorskip('absent_module')")
    project.write("bench/test_other.py", "def test_other(): pass")
    run = project.run_gate(*xdist_arguments)
    assert (run.status, "no cell was compared" in run.output) == (1, True)


@pytest.mark.parametrize(
    ("environment", "ini", "arguments", "expected_status"),
    [
        ("--modeleval-baseline=baseline", "", (), 1),
        ("", "addopts = --modeleval-baseline baseline", (), 1),
        ("", "", ("@arguments.txt",), 1),
        ("-o modeleval_baseline=baseline", "", (), 1),
        ("", "modeleval_baseline = baseline", (), 0),
        ("--modeleval-baseline=baseline", "", ("--modeleval-baseline=",), 0),
        ("--modeleval-baseline=baseline", "", ("--fixtures",), 0),
    ],
)
def test_baseline_argument_from_any_source_requires_a_cell(
    project, monkeypatch, environment, ini, arguments, expected_status
):
    monkeypatch.setenv("PYTEST_ADDOPTS", environment)
    project.write("pytest.ini", f"[pytest]\n{ini}")
    project.write("arguments.txt", "--modeleval-baseline=baseline")
    project.write("bench/test_models.py", "def test_unit(): pass")
    run = project.run(*arguments)
    assert (run.status, "no cell was compared" in run.output) == (expected_status, bool(expected_status))
