"""Recording a baseline, and the files that it consists of."""

import json
import shutil
from pathlib import Path

import pytest
from fake_server import MIB, ScriptedResponse

CELL_FILE = "calibration.default.en.jsonl"
STORED = Path(__file__).parents[1] / "compatibility" / "stored"


@pytest.fixture(autouse=True)
def _write_samples(project, server):
    project.write_calibration("s2", "s1", "s3", "s4")
    server.set_correct_samples("s1", "s2", "s3")


def read_records(project, name=CELL_FILE):
    return [json.loads(line) for line in project.read_baseline()[name].splitlines()]


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_a_cell_is_stored_sorted_with_its_provenance(project, workers):
    assert "Baseline recorded: 1 recorded" in project.record_baseline(*workers).output
    header, *samples = read_records(project)
    expected = {"format_version": 1, "accuracy": 0.75, "digest": "d-tiny:1b", "server_version": "0.99.0"}
    assert expected.items() <= header.items()
    assert all((header["template_hash"], header["accelerator"], header["settings"]["num_ctx"]))
    assert [(sample["id"], sample["reply"], sample["score"]) for sample in samples] == [
        *((f"s{n}", "yes", 1) for n in (1, 2, 3)),
        ("s4", "no", 0),
    ]
    assert (project.path / "baseline" / "tiny@1b" / CELL_FILE).exists()


def test_recording_on_another_host_and_in_another_order_gives_an_empty_diff(project, server, monkeypatch):
    server.ps["size_vram"] = 500 * MIB
    project.record_baseline()
    first = project.read_baseline()
    monkeypatch.setattr("socket.gethostname", lambda: "another-runner")
    server.ps["size_vram"] = 502 * MIB
    project.write_calibration("s4", "s3", "s2", "s1")
    project.record_baseline()
    assert project.read_baseline() == first


def test_recorded_replies_are_isolated_and_not_timed(project, server, backend):
    cached_response = ScriptedResponse("no", tokens=11, decode_seconds=1)
    isolated_response = ScriptedResponse("yes", tokens=11, decode_seconds=0.001)
    server.script = {"": lambda _: cached_response if server.cached else isolated_response}
    run = project.record_baseline("--modeleval-latency-samples=2")
    assert {sample["reply"] for sample in read_records(project)[1:]} == set(run.get_sample_values("reply")) == {"yes"}
    assert run.extras["n_timed"] == 2
    assert float(run.row["tps_p95"]) < 100  # no isolated request was timed


def test_a_cloud_model_gets_one_request_per_sample(project, server):
    project.write_candidates("- {tag: 'tiny:1b', cloud: true}")
    project.record_baseline("-m", "cloud")
    assert len(server.chats) == 1 + 4
    assert not any(body.get("raw") for body in server.get_request_bodies("/api/generate"))


def test_a_partial_run_prunes_nothing(project, server):
    project.write_calibration("s1", language="de")
    project.record_baseline()
    before = project.read_baseline()
    server.set_correct_samples()
    project.record_baseline("-k", "[en]", "--modeleval-samples=1")
    assert [sample["reply"] for sample in read_records(project)[1:]] == ["yes", "no", "yes", "no"]
    assert project.read_baseline()["calibration.default.de.jsonl"] == before["calibration.default.de.jsonl"]


def test_part_of_a_cell_is_not_recorded_over_another_models_replies(project, server):
    project.record_baseline()
    before = project.read_baseline()
    server.installed["tiny:1b"] = {"digest": "other"}
    run = project.run_gate("--modeleval-update-baseline", "--modeleval-samples=2")
    assert (run.status, project.read_baseline()) == (1, before)
    assert project.run(*run.find_command("update-baseline")[1:]).row["n_samples"] == "4"


@pytest.mark.parametrize("change", ["label", "unknown weights"])
def test_part_of_a_cell_is_not_recorded_if_the_other_samples_may_be_stale(project, server, change):
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: llama.cpp, endpoint: '{server.url}'}}")
    project.record_baseline()
    before = project.read_baseline()
    if change == "label":
        path = project.path / "datasets/calibration/dataset.jsonl"
        path.write_text(path.read_text().replace('"text": "s4"', '"text": "other"'))
    else:
        server.set_correct_samples()
    run = project.run_gate("--modeleval-update-baseline", "--modeleval-samples=2")
    assert (run.status, project.read_baseline()) == (1, before)


@pytest.mark.parametrize("status", ["error", "skipped"])
def test_a_cell_that_was_not_measured_is_never_recorded_and_fails_the_run(project, server, status):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    project.record_baseline()
    before = project.read_baseline()
    if status == "error":
        server.script = {"s3": ScriptedResponse(status=400, error="bad")}
    else:
        del server.installed["small:3b"]
    assert (project.run_gate("--modeleval-update-baseline").status, project.read_baseline()) == (1, before)


def test_a_write_that_fails_leaves_the_old_file_and_fails_the_run(project, server, monkeypatch):
    project.record_baseline()
    before, replace = project.read_baseline(), Path.replace

    def fail_replace(self, target):
        if target.name == CELL_FILE:
            raise OSError(28, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", fail_replace)
    server.set_correct_samples()
    run = project.run_gate("--modeleval-update-baseline")
    assert (run.status, project.read_baseline()) == (1, before)
    assert "was not recorded: No space left" in run.output


def test_only_an_unfiltered_run_drops_a_deleted_cell(project):
    project.write_calibration("s1", language="de")
    project.record_baseline()
    (project.path / "datasets/calibration/dataset.de.jsonl").unlink()
    assert "prunes nothing" in project.record_baseline("-k", "[en]").output
    project.record_baseline("-o", "modeleval_datasets=datasets")
    assert len(project.read_baseline()) == 2
    assert "Removed from the baseline 1 cell" in project.record_baseline().output
    assert list(project.read_baseline()) == [CELL_FILE]


def test_recording_into_a_runs_output_is_rejected(project):
    directory = project.run().directory
    before = sorted(directory.rglob("*"))
    for path in (directory, directory / "results.csv"):
        run = project.run(f"--modeleval-baseline={path}", "--modeleval-update-baseline")
        assert run.status != 0
        assert "record into a separate directory" in run.output
    assert sorted(directory.rglob("*")) == before


def test_recording_needs_a_directory_and_cannot_be_enabled_in_the_ini_file(project, server):
    assert "add --modeleval-baseline=" in project.run("--modeleval-update-baseline").output
    project.record_baseline()
    project.write("pytest.ini", "[pytest]\nmodeleval_baseline = baseline\nmodeleval_update_baseline = true")
    server.set_correct_samples()
    project.run().outcome.assert_outcomes(failed=1)


def test_a_byte_order_mark_and_windows_line_endings_are_accepted(project):
    project.record_baseline()
    path = project.path / "baseline" / "tiny@1b" / CELL_FILE
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert "Gate passed: 1 held" in project.run_gate().output


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "".join(text.splitlines(True)[:-1]), "was edited"),
        (lambda text: text.replace('"score": 1.0', '"score": 0.0', 1), "was edited"),
        (lambda text: "<<<<<<< HEAD\n" + text, f"{CELL_FILE}:1: not valid JSON"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade pytest-modeleval"),
        (lambda text: text.replace('"reply": "no", ', ""), f"{CELL_FILE}:5: 'reply' is missing"),
        (lambda text: "", "holds no samples"),
    ],
)
def test_a_corrupt_file_stops_the_run_before_any_request(project, server, edit, message):
    shutil.copytree(STORED / "baseline-1", project.path / "baseline")
    path = project.path / "baseline" / "tiny@1b" / CELL_FILE
    path.write_text(edit(path.read_text()))
    run = project.run_gate()
    assert (run.status != 0, server.requests) == (True, [])
    assert message in run.output


@pytest.mark.parametrize("stored", ["run-1", "run-1/results.csv", "baseline-1"])
def test_results_of_earlier_releases_still_gate(project, server, stored):
    name = stored.partition("/")[0]
    shutil.copytree(STORED / name, project.path / "stored" / name)
    project.write_calibration("s1", "s2", "s3", "s4")
    assert "Gate passed: 1 held" in project.run(f"--modeleval-baseline=stored/{stored}").output
    server.set_correct_samples()
    assert "0.750 -> 0.000" in project.run(f"--modeleval-baseline=stored/{stored}").output
