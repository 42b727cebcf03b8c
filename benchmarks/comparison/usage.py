"""Measure a command's wall time, CPU time and peak memory, excluding the model servers that it starts. Linux only."""

import contextlib
import itertools
import os
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from . import BenchmarkError

_SERVER_PROCESS_NAMES = ("ollama", "llama-server")
_POLL_INTERVAL_SECONDS = 0.05
_POLLS_PER_SCAN = 5  # listing the child processes reads all of /proc
_LOG_TAIL_LINE_COUNT = 12


@dataclass(frozen=True)
class ResourceUsage:
    """The resources that a command and its child processes used."""

    wall_seconds: float
    cpu_seconds: float
    peak_mb: float
    #: Whether one of its servers had a model file on its command line.
    has_loaded_model: bool = False


class _ProcessMonitor(threading.Thread):
    """Poll the process `pid` and its descendants until `stop_event` is set."""

    def __init__(self, pid):
        super().__init__(daemon=True)
        self.stop_event = threading.Event()
        self.peak_mb = 0
        self.has_loaded_model = False
        self._root_process = psutil.Process(pid)
        self._has_server = False
        #: The CPU time of each descendant that is not a server, as of its last scan.
        self._child_cpu_seconds = {}

    def run(self):
        for poll_index in itertools.count():
            if poll_index % _POLLS_PER_SCAN == 0:
                self._scan_children()
            processes = [self._root_process, *self._child_cpu_seconds]
            self.peak_mb = max(self.peak_mb, sum(map(_read_peak_mb, processes)))
            if self.stop_event.wait(_POLL_INTERVAL_SECONDS):
                return

    def _scan_children(self):
        """Detect servers among the descendants, and record the CPU time of the others."""
        for child in self._root_process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name() in _SERVER_PROCESS_NAMES:
                    self._child_cpu_seconds.pop(child, None)  # it was a shell before its exec
                    self._has_server = True
                    self.has_loaded_model |= not {"-m", "--model"}.isdisjoint(child.cmdline())
                else:
                    times = child.cpu_times()
                    self._child_cpu_seconds[child] = times.user + times.system

    def get_cpu_seconds(self):
        """Return the total CPU time. Use the kernel's exact total for children, unless that includes a server."""
        times = self._root_process.cpu_times()
        if self._has_server:
            child_seconds = sum(self._child_cpu_seconds.values())
        else:
            child_seconds = times.children_user + times.children_system
        return times.user + times.system + child_seconds


def _read_peak_mb(process):
    """Return the peak RSS of `process`. `ru_maxrss` would start at the parent's RSS and include the children's."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        if match := re.search(r"VmHWM:\s*(\d+)", status):
            return int(match[1]) / 1024
    return 0


def measure_command(command, working_directory, environment, log_path):
    """Run `command` in `working_directory` with `environment` and its output in `log_path`. Return its ResourceUsage.

    Raise BenchmarkError if its exit status is not 0.
    """
    # Every harness may cache bytecode, as in a normal installation.
    variables = {name: str(value) for name, value in environment.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with log_path.open("wb") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=working_directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    monitor = _ProcessMonitor(process.pid)
    monitor.start()
    try:
        # WNOWAIT does not reap the process, so its CPU times remain readable.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        wall_seconds = time.perf_counter() - start_time
        cpu_seconds = monitor.get_cpu_seconds()
    finally:
        monitor.stop_event.set()
        monitor.join()
        process.kill()
        process.wait()
    if process.returncode:
        log_lines = log_path.read_text(errors="replace").splitlines()
        log_tail = "\n".join(log_lines[-_LOG_TAIL_LINE_COUNT:])
        raise BenchmarkError(f"exit status {process.returncode}; the last lines of {log_path}:\n{log_tail}")
    return ResourceUsage(wall_seconds, cpu_seconds, monitor.peak_mb, monitor.has_loaded_model)
