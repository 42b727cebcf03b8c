"""Simulated GPUs and host names, and a plugin that records what each xdist worker was assigned.

`install_probe` copies this file into a project as its conftest.py, which workers on every host load.
"""

import json
import os
import socket
import time
from pathlib import Path

from pytest_modeleval.plugin.options import is_worker, read_settings
from pytest_modeleval.system import gpu

GPUS = ["GPU-aa11", "GPU-bb22", "GPU-cc33"]
_CRASHING_CELL = "[tiny:1b][calibration][default][de]"
_CRASH_SIGNAL_FILE = Path(__file__).with_name("crash_allowed")


def simulate_gpus(monkeypatch):
    """Make `GPUS` the GPUs of this process."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "list_gpu_uuids", lambda: GPUS)


def install_probe(project):
    """Give the workers of `project` two GPUs, and crash the worker that runs the German cell of tiny:1b."""
    project.write("conftest.py", Path(__file__).read_text())


def read_assignments(project):
    """Return the set of (run id, endpoint, GPU) with which tests of `project` have started."""
    return {tuple(json.loads(line)) for line in (project.path / "assignments.jsonl").read_text().splitlines()}


def pytest_configure(config):
    if is_worker(config):
        gpu.list_gpu_uuids = lambda: GPUS[:2]
        if "HOST_NAME" in os.environ:
            socket.gethostname = lambda: os.environ["HOST_NAME"]
    else:
        config.pluginmanager.register(_CrashBarrier())


def pytest_runtest_setup(item):
    settings = read_settings(item.config)
    with (item.config.rootpath / "assignments.jsonl").open("a") as file:
        file.write(json.dumps([settings.run_id, settings.endpoint, settings.gpu]) + "\n")
    if item.name.endswith(_CRASHING_CELL):
        while not _CRASH_SIGNAL_FILE.exists():
            time.sleep(0.005)
        os._exit(1)


class _CrashBarrier:
    """Delays the crash until the controller has handled the previous test. xdist fails if it sends to a dead worker."""

    def pytest_runtest_logstart(self, nodeid):
        if nodeid.endswith(_CRASHING_CELL):
            _CRASH_SIGNAL_FILE.touch()
