"""Runs in which pytest-timeout stops a test."""

import signal
import threading

import pytest
from fake_server import ScriptedResponse
from forced_concurrency import force_concurrency

# This timeout never expires. `create_timeout_response` sends its signal during a chosen request instead.
TIMEOUT_ARGUMENTS = "--timeout=600", "--timeout-method=signal"
BLOCKED_RESPONSE = ScriptedResponse(first_token_delay_seconds=600)


def create_timeout_response():
    """Return a scripted response that triggers the timeout during its first request, and succeeds afterwards."""
    first_request = threading.Lock()

    def respond(_):
        if not first_request.acquire(blocking=False):
            return "yes"
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
        return BLOCKED_RESPONSE

    return respond


def get_statuses(run):
    return {row["language"]: row["status"] for row in run.rows}


def test_timeout_fails_only_its_cell_and_the_run_can_be_resumed(project, server):
    project.write_calibration("s1", "s2", "s3")
    project.write_calibration("t1", language="de")
    server.script = {"s3": create_timeout_response(), "": "yes"}
    run = project.run(*TIMEOUT_ARGUMENTS)
    assert (run.status, get_statuses(run)) == (1, {"en": "error", "de": "ok"})
    assert "pytest-timeout" in next(row["error"] for row in run.rows if row["error"])
    # The reload ensures that the next cell is not timed while the abandoned request is still running.
    assert [kind for kind, _ in server.events] == ["load", "unload"] * 2
    resumed = project.run(f"--modeleval-resume={run.directory}")
    assert (resumed.status, [row["accuracy"] for row in resumed.rows]) == (0, ["1.0"] * 2)
    assert sum("s1" in prompt for prompt in server.prompts) == 1


@pytest.mark.parametrize("sample", ["de01", "en06"], ids=["latency phase", "concurrent requests"])
def test_timeout_in_a_batch_leaves_the_next_cell_complete(project, server, monkeypatch, sample):
    force_concurrency(monkeypatch)
    server.ps["size_vram"] = server.ps["size"]
    project.write_calibration(*(f"en{number:02}" for number in range(9)))
    project.write_calibration("de00", "de01", "de02", language="de")
    server.script = {sample: create_timeout_response(), "de02": "no", "": "yes"}
    run = project.run(*TIMEOUT_ARGUMENTS, "--modeleval-latency-samples=2")
    assert (run.status, get_statuses(run)) == (1, {"en": "error", "de": "ok"})
    assert [(attempt["score"], bool(attempt["e2e_ms"])) for attempt in run.samples] == [
        (1, True),
        (1, True),
        (0, False),
    ]
    assert [kind for kind, _ in server.events] == ["load", "unload"] * 2


def test_timeout_that_exits_the_process_loses_no_finished_cell(project, server):
    project.write_calibration("s1")
    project.write_calibration("t1", language="de")
    conftest = project.write(
        "conftest.py",
        """
        import pytest

        def pytest_itemcollected(item):
            if "[de]" in item.name:
                item.add_marker(pytest.mark.timeout(0.01, method="thread"))
        """,
    )
    server.script = {"t1": BLOCKED_RESPONSE, "": "yes"}
    run = project.run_in_subprocess()
    assert (run.status, get_statuses(run)) == (1, {"en": "ok"})
    conftest.unlink()  # the resumed run is in this process, which the timeout would exit
    server.script = {"": "yes"}
    assert get_statuses(project.run(f"--modeleval-resume={run.directory}")) == {"en": "ok", "de": "ok"}
