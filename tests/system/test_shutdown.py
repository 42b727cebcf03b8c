"""Managed servers end with pytest."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from project import DISABLED_PLUGIN_ARGUMENTS, Run
from real_servers import (
    BACKENDS,
    list_started_processes,
    wait_until,
    write_smoke_candidates,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("send_signal", "signal_number", "workers"),
    [
        (os.killpg, signal.SIGINT, ()),
        (os.kill, signal.SIGKILL, ()),
        (os.killpg, signal.SIGKILL, ("-n", "1")),
    ],
    ids=["ctrl-c", "kill", "kill-group"],
)
def test_no_server_outlives_pytest_and_finished_rows_are_on_disk(
    project, weights, backend, send_signal, signal_number, workers
):
    write_smoke_candidates(project, backend)
    project.write_calibration("first")
    project.write_calibration(*(f"text {n}" for n in range(2000)), language="de")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "bench",
        "--modeleval-samples=2000",
        *DISABLED_PLUGIN_ARGUMENTS,
        *workers,
    ]
    enable_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.DEVNULL, preexec_fn=enable_ctrl_c
    ) as process:
        try:
            wait_until(lambda: any(path.read_text().count("\n") > 1 for path in project.path.glob("results/*/*.csv")))
            assert {"ollama", "llama-server"} & {child.info["name"] for child in list_started_processes(project)}
        finally:
            send_signal(process.pid, signal_number)
    wait_until(lambda: not list_started_processes(project), seconds=15)
    run = Run(project)
    assert (run.row["language"], run.row["status"], run.get_sample_values("id")) == ("en", "ok", ["first"])
    assert (run.directory / "report.html").exists() == (signal_number == signal.SIGINT)
