"""A full or read-only disk, concurrent runs, and killed runs."""

import contextlib
import json
import os
import random
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
from command_line import run_cli
from fault_injection import PHASES, fail_result_writes, read_stored_scores, start_fork_server
from project import read_csv

CSV = "--modeleval-csv=all.csv"
GATING = (CSV, "--modeleval-baseline=baseline")
RECORDING = (*GATING, "--modeleval-update-baseline")
SCORES = {"en": [1, 0, 1], "de": [0, 1]}
DISK_FULL_MESSAGE = "File too large"  # the error message of RLIMIT_FSIZE
RUN_FILES = {"results.csv", "samples.jsonl", "run.json", "report.html", "summary.md"}


@pytest.fixture(scope="module")
def fork_server():
    with start_fork_server() as server:
        yield server


@pytest.fixture(autouse=True)
def _write_two_cells(project, server):
    project.write_calibration("e1", "e2", "e3")
    project.write_calibration("d1", "d2", language="de")
    server.set_correct_samples("e1", "e3", "d2")


def get_cache_directory():
    return Path(os.environ["MODELEVAL_CACHE_DIR"])


def assert_files_are_valid(project, run_directory):
    """Assert that each file that exists can be read and reported, and holds only correct scores."""
    stored_sources = [project.path / "baseline"]
    csv_sources = {project.path / "all.csv": project.path / "all.csv"}
    if run_directory and (run_directory / "results.csv").exists():
        stored_sources.append(run_directory)
        csv_sources[run_directory / "results.csv"] = run_directory
    for path in filter(Path.exists, stored_sources):
        assert read_stored_scores(path).items() <= SCORES.items()
    for csv_path, source in csv_sources.items():
        if csv_path.exists() and read_csv(csv_path):
            assert run_cli(["report", str(source), "--output=report"]) == 0
    for path in get_cache_directory().glob("replies/*.sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def assert_run_is_complete(project, run):
    assert (run.status, read_stored_scores(run.directory), len(run.samples)) == (0, SCORES, 5), run.output
    assert read_csv(project.path / "all.csv") == run.rows
    assert {path.name for path in run.directory.iterdir()} == RUN_FILES


def build_resume_arguments(run, arguments):
    """Return `arguments` with the option that resumes `run`. A run without run.json sent no request, and restarts."""
    can_resume = run.directory and (run.directory / "run.json").exists()
    return [*arguments, f"--modeleval-resume={run.directory}"] if can_resume else arguments


@pytest.mark.parametrize(
    ("phase", "file_name", "write_number", "message"),
    [
        ("startup", ".results.csv", 1, "set --modeleval-output"),
        ("generation", "a request", 20, "the reply cache is disabled"),
        ("recording", ".run.json", 1, "the results cannot be saved"),
        ("recording", "samples.jsonl", 2, "the results cannot be saved"),
        ("recording", "results.csv", 2, "the results cannot be saved"),
        ("recording", "all.csv", 2, "all.csv cannot be written"),
        ("report", ".report.html", 1, "1 run-level failure"),
        ("report", ".run.json", 1, "1 run-level failure"),
    ],
)
def test_a_full_disk_fails_the_run_and_resuming_completes_it(
    project, fork_server, phase, file_name, write_number, message
):
    failed_run = fork_server.run(project, *RECORDING, disk_full=[phase, file_name, write_number])
    assert (failed_run.status != 0, DISK_FULL_MESSAGE in failed_run.output, message in failed_run.output) == (
        True,
        True,
        True,
    ), failed_run.output
    assert ("--modeleval-resume" in failed_run.output) == (phase != "startup")
    assert ("report.html" in failed_run.output) == (failed_run.directory / "report.html").exists()
    assert_files_are_valid(project, failed_run.directory)
    assert all(
        path.read_bytes()[-1:] in b"\n" for path in (*failed_run.directory.glob("*.[cj]s*"), *Path().glob("*.csv"))
    )

    assert_run_is_complete(project, project.run(*build_resume_arguments(failed_run, RECORDING)))
    assert read_stored_scores(project.path / "baseline") == SCORES


def test_a_full_disk_stops_the_requests_and_resuming_repeats_none(project, server, monkeypatch):
    with monkeypatch.context() as patch:
        fail_result_writes(patch)
        first = project.run(CSV)
    assert (first.status, "Text: d1" in str(server.prompts)) == (pytest.ExitCode.INTERRUPTED, False)
    server.requests.clear()
    assert_run_is_complete(project, project.run(*first.find_command("--modeleval-resume")[1:]))
    assert "Text: e" not in str(server.prompts)


@pytest.mark.parametrize(
    ("directory", "status", "message"),
    [
        ("results", 4, "set --modeleval-output"),
        ("{cache}", 4, "set MODELEVAL_CACHE_DIR"),
        ("{cache}/devices/", 1, "set MODELEVAL_CACHE_DIR"),
        ("baseline", 1, "2 could not be checked"),
    ],
)
def test_a_read_only_directory_is_reported(project, fork_server, directory, status, message):
    directory = os.path.join(project.path, directory.format(cache=get_cache_directory()))  # noqa: PTH118
    run = fork_server.run(project, *RECORDING, read_only=directory)
    assert (run.status, "Read-only file system" in run.output, message in run.output) == (status, True, True), (
        run.output
    )
    assert "2 recorded" not in run.output


def test_a_dangling_results_symlink_is_rejected(project):
    (project.path / "results").symlink_to("unmounted/results")
    assert "set --modeleval-output" in project.run().output


def test_concurrent_runs_share_one_cache_csv_and_baseline(project, fork_server):
    runs = fork_server.run_concurrently(project, *[["bench", *RECORDING]] * 2)
    assert [run.status for run in runs] == [0, 0], runs[0].output + runs[1].output
    assert [read_stored_scores(path) for path in (*project.path.glob("results/*"), project.path / "baseline")] == [
        SCORES
    ] * 3
    assert sorted(row["language"] for row in read_csv(project.path / "all.csv")) == ["de", "de", "en", "en"]


def test_a_run_that_was_killed_while_creating_its_directory_can_be_resumed(project, fork_server):
    killed = fork_server.run(project, CSV, kill=["generation", 1, 0])
    for name in ("results.csv", "samples.jsonl"):
        (killed.directory / name).rename(killed.directory / f".{name}.1.tmp")
    assert_run_is_complete(project, project.run(*build_resume_arguments(killed, [CSV])))


@pytest.mark.parametrize("arguments", [RECORDING, GATING], ids=["recording", "gating"])
def test_resuming_after_random_kills_gives_the_scores_of_an_uninterrupted_run(project, fork_server, arguments):
    """Kill ten runs, in all phases. Every second one is itself a resumed run."""

    def delete_outputs():
        shutil.rmtree(get_cache_directory())
        shutil.rmtree("results")
        if arguments == RECORDING:
            shutil.rmtree("baseline")
        Path("all.csv").unlink()

    project.record_baseline(CSV)
    recorded = project.read_baseline()
    delete_outputs()
    complete_run = fork_server.run(project, *arguments)
    event_counts = json.loads(complete_run.output.rpartition("event counts: ")[2])
    rng = random.Random(len(arguments))
    phases = [*PHASES, *PHASES, "generation", "recording"]
    rng.shuffle(phases)
    for pair in zip(phases[:5], phases[5:], strict=True):
        delete_outputs()
        command = arguments
        for phase in pair:
            # With a delay, the kill interrupts the operation that the event starts.
            kill = [phase, rng.randint(1, event_counts[phase]), rng.choice([0, rng.uniform(0, 0.002)])]
            killed = fork_server.run(project, *command, kill=kill)
            assert killed.status == -signal.SIGKILL, killed.output
            assert_files_are_valid(project, killed.directory)
            command = build_resume_arguments(killed, arguments)
        run = project.run(*command)
        assert_run_is_complete(project, run)
        assert project.read_baseline() == recorded
