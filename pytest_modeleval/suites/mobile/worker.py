"""Call third-party code in a subprocess, so that a crash or a hang affects only one attempt."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from pytest_modeleval.core.errors import RunError

#: The symbolic checker has its own timeouts, whose sum is lower.
CALL_TIMEOUT_SECONDS = 30.0
_INSTALL_COMMAND = "pip install 'pytest-modeleval[mobile]'"


class WorkerCrashedError(RunError):
    """A call raised, crashed or timed out. The next call can proceed. Outside an attempt, this fails the run."""


def require_package(module_name: str, task_name: str) -> None:
    """Raise RunError if `module_name`, which the task `task_name` needs, is not installed."""
    if not importlib.util.find_spec(module_name):
        raise RunError(f"{task_name} needs the package {module_name.replace('_', '-')}; run: {_INSTALL_COMMAND}")


class Worker:
    """A subprocess that runs the functions of `worker_process.<module_name>`, with extra `environment` variables.

    The module's `initialize` function must verify its setup, and raise if that is incomplete.
    """

    def __init__(self, module_name: str, environment: Mapping[str, str]) -> None:
        self._module_name = module_name
        # The iteration order of sets and the time zone can affect a result.
        self._environment = {**environment, "PYTHONHASHSEED": "0", "TZ": "UTC"}
        #: None during a call, so that an interrupted process is not reused: it would answer the previous call.
        self._idle_process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()

    def start(self) -> subprocess.Popen[bytes]:
        """Return the idle process, starting a new one if there is none."""
        if self._idle_process and self._idle_process.poll() is None:
            return self._idle_process
        self.close()
        log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # -P: the project's directories, such as datasets/, must not be importable.
        # -W: with PYTHONWARNINGS=error, a checker's warning would count as a wrong answer.
        command = [sys.executable, "-P", "-Wignore", "-m", f"{__package__}.worker_process.serve", self._module_name]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=os.environ | self._environment
        )
        self._cleanup.callback(process.communicate)
        self._cleanup.callback(process.kill)
        assert process.stdout
        if not process.stdout.readline():
            process.wait()
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            hint = f"If a package is missing or outdated, run: {_INSTALL_COMMAND}"
            raise RunError(f"the scorer could not start: {last_line}. {hint}")
        self._idle_process = process
        return process

    def __call__(self, function_name: str, *arguments: object) -> Any:
        """Return the result of `function_name(*arguments)` in the subprocess. Values are transferred as JSON."""
        process = self.start()
        self._idle_process = None
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(OSError):  # a broken pipe, which is EINVAL on Windows
            process.stdin.write(json.dumps([function_name, arguments, CALL_TIMEOUT_SECONDS]).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            self.close()
            raise WorkerCrashedError(f"the scorer crashed, or took over {CALL_TIMEOUT_SECONDS:g} s")
        self._idle_process = process
        status, value = json.loads(line)
        if status == "setup_error":
            raise RunError(f"the scorer is not set up: {value}")
        if status == "raised":
            raise WorkerCrashedError(value)
        return value

    def close(self) -> None:
        """Kill the process. A later call starts a new one."""
        self._idle_process = None
        self._cleanup.close()
