"""A crash of a managed server, and its effect on the gate, on concurrent requests and on private tasks."""

import functools

import pytest
from forced_concurrency import force_concurrency
from scripted_ollama import install_scripted_ollama


@pytest.fixture
def install_ollama(project, monkeypatch):
    return functools.partial(install_scripted_ollama, project, monkeypatch)


def test_a_restart_keeps_the_request_order_of_a_run_directory_baseline(project, install_ollama):
    project.write_calibration("s1", "s2", "s3", "s4")
    install_ollama("""
        server.script = {"s1": lambda _: "yes" if "warm-up" in server.cached else "no"}
        server.script |= {"s3": lambda _: crash_once() or "yes", "": "yes"}
    """)
    marker_file = project.write("crashed", "")
    baseline_run = project.run()
    marker_file.unlink()
    run = project.run(f"--modeleval-baseline={baseline_run.directory}", "--modeleval-fresh")
    assert (run.extras["gate"]["verdict"], run.row["accuracy"], run.extras["n_timed"]) == ("held", "1.0", 4)
    assert "was restarted" in run.output


def test_a_crash_during_concurrent_requests_is_reported_and_loses_no_sample(project, install_ollama, monkeypatch):
    project.write_calibration(*(f"s{number}" for number in range(8)))
    script = 'server.script = {"": lambda _: os.environ["OLLAMA_NUM_PARALLEL"] != "1" and crash_once() or "yes"}'
    install_ollama(script, max_slots=4)
    force_concurrency(monkeypatch)
    run = project.run("--modeleval-latency-samples=2")
    assert (run.row["accuracy"], len(run.samples)) == ("1.0", 8)
    assert "was restarted" in run.output


def test_a_model_that_has_loaded_before_survives_one_load_failure(project, install_ollama):
    project.write_calibration("s1", "s2")
    project.write_calibration("t1", language="de")
    install_ollama("""
        server.script = {"s2": lambda _: crash_once() or "yes", "": "yes"}
        if os.path.exists("crashed"):
            crash_once("crashed-on-start")
    """)
    run = project.run()
    assert [row["status"] for row in run.rows] == ["error", "ok"]
    assert run.get_sample_values("id") == ["s1", "t1"]


def test_a_server_that_streams_forever_gets_one_restart_and_its_log_is_in_the_error(project, install_ollama):
    project.write_calibration("s1", "s2")
    project.write_calibration("s2", language="de")
    install_ollama("""
        print("a line of the log", flush=True)
        print("started", file=open("starts", "a"), flush=True)
        server.script = {"s2": ScriptedResponse(map(str, range(10**6)), piece_delay_seconds=0.05)}
    """)
    project.write_candidates("- {tag: 'tiny:1b', options: {max_tokens: 1}}")
    run = project.run("--modeleval-timeout=1.5")
    assert all(
        "did not finish its response" in row["error"] and "a line of the log" in row["error"] for row in run.rows
    )
    assert (project.path / "starts").read_text().count("started") == 3
    assert run.get_sample_values("id") == ["s1"]


def test_the_log_is_redacted_in_every_cell_of_a_run_with_a_private_task(project, install_ollama):
    project.write_task("prompt: '{q}'\nscorer: exact\nprivate: true", "q,label\nSECRET,x", name="first")
    project.write_task("prompt: '{q}'\nscorer: exact", "q,label\npublic,x", name="second")
    install_ollama("""
        server.script = {"SECRET": lambda _: print("SECRET", flush=True) or "x"}
        server.script["public"] = ScriptedResponse(status=500, error="internal error")
    """)
    run = project.run()
    assert "Its log may quote a private task" in run.rows[1]["error"]
    assert "SECRET" not in run.all_output
