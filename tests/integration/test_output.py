"""The files and the terminal output of a run, with and without xdist."""

import json
import socket

import pytest
from fake_server import ScriptedResponse
from project import read_csv

COLUMNS = (
    "model_tag,task,mode,language,n_samples,accuracy,ttft_p50_ms,ttft_p95_ms,tps_p50,tps_p95,e2e_p50_ms,e2e_p95_ms,"
    "vram_resident_mb,vram_peak_mb,host,gpu,ollama_version,run_date,error,extras_json,backend,status,accuracy_low,"
    "accuracy_high,n_unusable,ram_peak_mb,digest,server_version"
)
HOSTILE_TEXT = "<script>alert(1)</script>\x1b]0;title\x07\ud800"
HOSTILE_SCRIPT = {"s1": HOSTILE_TEXT, "s2": ScriptedResponse(status=400, error=HOSTILE_TEXT)}


@pytest.fixture(autouse=True)
def _write_samples(project, server):
    project.write_calibration("s1", "s2")
    server.script = {"s1": "yes"}


def test_a_run_writes_its_files_and_prints_a_table(project):
    run = project.run()
    assert (run.directory / "results.csv").read_text().splitlines()[0] == COLUMNS
    identity = {"backend": "ollama", "digest": "d-tiny:1b", "ollama_version": "0.99.0", "host": socket.gethostname()}
    assert identity.items() <= run.row.items()
    first = {"model_tag": "tiny:1b", "task": "calibration", "mode": "default", "language": "en", "id": "s1"}
    assert (first | {"repeat": 0, "reply": "yes", "score": 1, "outcome": "ok"}).items() <= run.samples[0].items()

    metadata = json.loads((run.directory / "run.json").read_text())
    assert (metadata["format_version"], metadata["exit_status"]) == (1, 0)
    assert metadata["options"]["latency_samples"] == 20
    assert metadata["host"]["server_versions"] == {"ollama": ["0.99.0"]}
    assert all(metadata["host"][key] for key in ("cpu", "ram_mb", "os"))

    page = (run.directory / "report.html").read_text()
    assert ">0.500<" in page
    assert "test_cell[tiny:1b][calibration][default][en]" in page
    run.outcome.stdout.fnmatch_lines(
        ["tiny:1b", "  calibration  en * 2 * 0.500  0.09-0.91 *", "*Nothing was gated*", f"Report: *{run.directory}*"]
    )


def test_a_row_is_on_disk_before_the_next_cell_starts(project, server):
    project.write_calibration("later", language="de")
    stored_rows = []
    server.script["later"] = lambda _: (
        stored_rows.extend(read_csv(next(project.path.glob("results/*/results.csv")))) or "no"
    )
    project.run()
    assert [row["language"] for row in stored_rows] == ["en"]


def test_no_earlier_run_is_overwritten(project, server):
    assert project.run().directory != project.run().directory
    assert project.run("--modeleval-output=out").status == 0
    before, request_count = (project.path / "out" / "results.csv").read_bytes(), len(server.chats)
    for workers in ((), ("-n", "1")):
        rejected_run = project.run("--modeleval-output=out", *workers)
        assert rejected_run.status == pytest.ExitCode.USAGE_ERROR
        assert "already contains results.csv" in rejected_run.output
    assert ((project.path / "out" / "results.csv").read_bytes(), len(server.chats)) == (before, request_count)


def test_the_extra_csv_is_split_by_language_and_only_appended_to(project):
    project.write_calibration("s1", language="de")
    for _ in range(2):
        project.run("--modeleval-csv=by/{language}.csv")
    assert [row["accuracy"] for row in read_csv(project.path / "by" / "de.csv")] == ["1.0", "1.0"]
    other_csv = project.write("mine.csv", "a,b\n")
    run = project.run("--modeleval-csv=mine.csv")
    assert (run.status, other_csv.read_text()) == (pytest.ExitCode.USAGE_ERROR, "a,b\n")
    other_csv = other_csv.rename("mine-de.csv")  # detected only when the first row is appended
    run = project.run("--modeleval-csv=mine-{language}.csv")
    assert (run.status, other_csv.read_text(), len(run.rows)) == (1, "a,b\n", 2)


def test_the_users_own_html_and_junit_reports_still_work(project):
    run = project.run("--html=mine.html", "--junitxml=mine.xml")
    assert 'tests="1"' in (project.path / "mine.xml").read_text()
    for page in (project.path / "mine.html", run.directory / "report.html"):
        assert page.read_text().count('id="modeleval"') == 1


def test_the_report_copies_no_ci_variable(project, monkeypatch):
    monkeypatch.setenv("JENKINS_URL", "http://ci.example")
    monkeypatch.setenv("GIT_URL", "https://me:hunter2@git.example/repo")
    page = (project.run().directory / "report.html").read_text()
    assert "hunter2" not in page
    assert "cpu_threads" in page


def test_it_runs_without_the_other_plugins(project):
    run = project.run("-p", "no:html", "-p", "no:xdist", "-p", "no:benchmark", "-W", "error", "--strict-markers")
    assert (run.status, run.row["accuracy"]) == (0, "0.5")


def assert_hostile_text_is_escaped(run):
    assert run.get_sample_values("reply")[0] == HOSTILE_TEXT
    assert "&lt;script&gt;alert(1)" in run.page
    assert "<script>alert(1)" not in run.page
    assert "\x1b]" not in run.output + (run.directory / "results.csv").read_text()


def test_text_from_a_model_or_server_is_escaped(project, server):
    server.script = HOSTILE_SCRIPT
    run = project.run()
    assert len(run.samples) == 1
    assert_hostile_text_is_escaped(run)


def test_a_csv_cell_is_never_a_formula(project, server, monkeypatch):
    monkeypatch.setattr("fake_server._Handler._api_version", lambda *_: {"version": "=1+1"})
    assert project.run().row["server_version"] == "'=1+1"


def test_two_workers_give_the_same_rows_and_load_one_model_at_a_time(project, server):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b\n- tag: absent:1b")
    project.write_calibration("s1", language="de")
    project.write_calibration("s2", language="fr")

    def get_rows_without_timings(run):
        return sorted([value for name, value in row.items() if not name.endswith(("_ms", "_date"))] for row in run.rows)

    single_run = project.run()
    server.events.clear()
    server.script["s2"] = ScriptedResponse(end_delay_seconds=0.1)  # without the device lock, the workers would overlap
    xdist_run = project.run("-n", "2")
    assert get_rows_without_timings(xdist_run) == get_rows_without_timings(single_run)
    assert (len(xdist_run.rows), len(xdist_run.samples)) == (9, 8)
    assert [event for event, _ in server.events] == ["load", "unload", "load", "unload"]
    assert "small:3b" in (xdist_run.directory / "report.html").read_text()


def test_a_worker_crash_is_one_error_row_and_text_from_a_worker_is_escaped(project, server):
    server.script = HOSTILE_SCRIPT
    for language in ("ar", "de", "fr"):
        project.write_calibration("s3", language=language)
    project.write(
        "conftest.py",
        """
        import os, signal, time

        def pytest_runtest_setup(item):
            if "[de]" in item.name:
                signal.alarm(120)  # so that a hang fails the test
                path = next(item.config.rootpath.glob("results/*/results.csv"))
                while ",ar," not in path.read_text():  # until the controller has recorded the previous cell
                    time.sleep(0.01)
                os._exit(1)
        """,
    )
    run = project.run("-n", "1")
    statuses = [(row["language"], row["status"]) for row in run.rows]
    assert statuses == [("en", "error"), ("ar", "ok"), ("fr", "ok"), ("de", "error")]
    assert run.get_sample_values("language") == ["en", "ar", "fr"]
    assert_hostile_text_is_escaped(run)


def test_a_cell_whose_other_fixture_fails_still_has_a_row(project):
    project.write("conftest.py", "import pytest\n@pytest.fixture(autouse=True)\ndef failing_fixture(): 1 / 0")
    assert "ZeroDivisionError" in project.run().row["error"]


def test_a_skipped_test_hides_no_measurement_and_fails_the_run_if_it_is_the_only_one(project):
    project.write("bench/test_first.py", "import pytest\n@pytest.mark.skip\ndef test_first(result): pass")
    assert project.run().row["accuracy"] == "0.5"
    single_run = project.run("-k", "test_first")
    assert (single_run.row["status"], single_run.status) == ("skipped", 1)
