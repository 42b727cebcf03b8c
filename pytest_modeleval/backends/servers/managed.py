"""Start a server process on a free loopback port, and stop it when this process ends for any reason."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from pytest_modeleval.backends.http.client import HttpClient, is_reachable
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.system.processes import filter_listening_sockets, get_inherited_environment, list_process_tree

# Starts a watchdog in the server's process group, then execs the server. The watchdog blocks on a pipe whose write
# end only this process holds, so it wakes on any exit, SIGKILL included, and kills the group. It is a shell, not
# Python, so that `pkill python` does not kill it too.
_WATCHDOG_SCRIPT = """
exec 3<&0
( (trap '' TERM; read -r _ <&3; kill -s TERM 0; sleep 2; kill -s KILL 0) & )
exec "$@" </dev/null 3<&-
"""
_MAX_START_ATTEMPTS = 3
# A server that cannot bind its port exits within this time.
_BIND_TIMEOUT_SECONDS = 10
_STOP_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.05
_LOG_TAIL_BYTES = 1 << 16
_LOG_TAIL_LINE_COUNT = 8
_MAX_LOG_LINE_CHARACTERS = 400
# Ollama logs both for each request: its access log, and a warning about `typical_p`.
_ROUTINE_LINE_PATTERN = re.compile(r'^\[GIN\]|msg="deprecated option provided"')

#: Returns the command and the additional environment variables that start a server on a given port.
type LaunchBuilder = Callable[[int], tuple[Sequence[str], Mapping[str, str]]]


class ManagedServer:
    """A server that is started as `build_launch` says, and is ready when its `health_path` responds.

    `timeout_seconds` limits the start and each request. `gpu_uuid` pins the server to one GPU.
    """

    def __init__(
        self, build_launch: LaunchBuilder, health_path: str, timeout_seconds: float, gpu_uuid: str | None
    ) -> None:
        #: Omit the server's log from error messages. Set this before sending the prompts of a private task.
        self.redacts_log = False
        if os.name != "posix":
            raise RunError("servers are started only on Linux and macOS; start one and pass --modeleval-endpoint")
        # Another program can bind the port before the server does.
        for remaining_attempts in reversed(range(_MAX_START_ATTEMPTS)):
            port = _find_free_port()
            command, variables = build_launch(port)
            self.program = command[0]
            self.http = HttpClient(f"http://127.0.0.1:{port}", timeout_seconds, read_log_tail=self._read_log_tail)
            self._start_process(command, get_inherited_environment(gpu_uuid) | dict(variables))
            try:
                self._wait_until_ready(port, health_path, timeout_seconds)
                return
            except BaseException as error:
                self.stop()
                if not (remaining_attempts and isinstance(error, RunError) and _is_port_in_use(port)):
                    raise

    def _start_process(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed in stop()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "modeleval-guard", *command],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,  # a signal to pytest's process group must not reach the watchdog
            )
        except OSError as error:
            raise RunError(f"{self.program} could not be started: {error.strerror}") from None

    def _wait_until_ready(self, port: int, health_path: str, timeout_seconds: float) -> None:
        """Wait until this process serves `port`. A response alone may come from another run's server and model."""
        deadline = time.monotonic() + timeout_seconds
        first_response_time = None
        while self.is_running:
            if is_reachable(self.http.url, health_path):
                first_response_time = first_response_time or time.monotonic()
                if self._is_listening(port) or time.monotonic() > first_response_time + _BIND_TIMEOUT_SECONDS:
                    return
            elif time.monotonic() > deadline:
                message = f"{self.program} was not ready after {timeout_seconds:g} s; raise --modeleval-timeout."
                raise RunError(message + self._read_log_tail())
            time.sleep(_POLL_INTERVAL_SECONDS)
        raise RunError(f"{self.program} exited while starting.{self._read_log_tail()}")

    def _is_listening(self, port: int) -> bool:
        """Return False also if the socket is not visible, as when the program is a script that starts a container."""
        with contextlib.suppress(psutil.Error):
            processes = list_process_tree(self.pid)
            return any(filter_listening_sockets(process.net_connections("tcp"), port) for process in processes)
        return False

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited."""
        return self._process.poll() is None

    @property
    def has_crashed(self) -> bool:
        """Whether the process has exited, or a request to it has timed out."""
        return self.http.has_timed_out or not self.is_running

    @property
    def pid(self) -> int:
        """The id of the process and of its process group."""
        return self._process.pid

    def stop(self) -> None:
        """Terminate the process group, and kill it after a timeout. A second call does nothing."""
        if self._log.closed:  # the group's id may have been reused since
            return
        self.http.close()
        self._send_signal(signal.SIGKILL if self.http.has_timed_out else signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_TIMEOUT_SECONDS)
        self._send_signal(signal.SIGKILL)
        self._process.communicate()
        self._log.close()

    def _send_signal(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the latter on macOS, for a group of zombies
            os.killpg(self._process.pid, signal_number)

    def _read_log_tail(self) -> str:
        """Return the suffix of an error message: the exit status, if any, and the last lines of the log."""
        if self._log.closed:
            return ""
        status = self._process.poll()
        # On the message's first line, because a report shows only that.
        exit_description = f" (The server {_describe_exit_status(status)}.)" if status else ""
        if self.redacts_log:
            return f"{exit_description}\nIts log may quote a private task, and is withheld."
        log_size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, log_size - _LOG_TAIL_BYTES))
        lines = self._log.read().decode(errors="replace").splitlines()
        relevant_lines = [line for line in lines if line.strip() and not _ROUTINE_LINE_PATTERN.search(line)]
        tail = [line[:_MAX_LOG_LINE_CHARACTERS] for line in relevant_lines[-_LOG_TAIL_LINE_COUNT:]]
        return "\n".join([exit_description, "The server's log ends:", *tail])


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_port_in_use(port: int) -> bool:
    """Test by binding `port`, because llama-server can exit before it logs a bind error."""
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return False
    return True


def _describe_exit_status(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, as happens when the machine runs out of memory"
    return f"exited with status {status}" if status > 0 else f"ended on a signal: {signal.strsignal(-status)}"
