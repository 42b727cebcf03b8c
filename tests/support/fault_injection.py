"""Run pytest with a fault at a chosen event. Each run is forked from one process that has done the imports."""

import contextlib
import errno
import gc
import importlib
import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from project import DISABLED_PLUGIN_ARGUMENTS, Run

import pytest_modeleval
from pytest_modeleval.storage import run_directory
from pytest_modeleval.storage.reader import read_source

PHASES = ("startup", "generation", "recording", "report")
_WRITE_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.truncate")
_PRELOADED_LIBRARIES = (
    *("jinja2", "numpy", "rich.console", "rich.progress", "rich.table", "tenacity"),
    *("pytest_benchmark.plugin", "pytest_html.plugin", "pytest_metadata.plugin", "pytest_timeout", "xdist.plugin"),
)


def read_stored_scores(path):
    """Return the scores by language in the run or baseline at `path`, as `modeleval report` reads them."""
    return {row.language: [attempt.score for attempt in row.samples] for row in read_source(path).rows}


def fail_result_writes(monkeypatch):
    """Make every append to a run directory fail as on a full disk."""

    def fail_append(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(run_directory, "append_atomically", fail_append)


class FaultInjector:
    """A pytest plugin that counts events, each a request or an access to a file under `root`, and injects a fault.

    `kill` is a phase, an event number in that phase, and a delay in seconds before SIGKILL.
    `disk_full` is a phase, a part of a file name, and the number of the matching write at which the disk becomes full.
    `read_only` is the prefix of the paths that cannot be written.
    """

    def __init__(self, root, kill=None, disk_full=None, read_only=None):
        self.root, self.kill, self.disk_full, self.read_only = root, kill, disk_full, read_only
        self.phase = PHASES[0]
        self.event_counts = Counter()
        self.matching_write_count = 0

    def handle_audit_event(self, event, arguments):
        if event == "http.client.send":
            self._handle_event("a request", is_write=True)
        elif event in ("open", "sqlite3.connect", *_WRITE_EVENTS) and str(arguments[0]).startswith(self.root):
            is_write = event in _WRITE_EVENTS or (event == "open" and arguments[2] & os.O_ACCMODE)
            self._handle_event(str(arguments[0]), is_write)

    def _handle_event(self, name, is_write):
        self.event_counts[self.phase] += 1
        if self.kill and self.kill[:2] == [self.phase, self.event_counts[self.phase]]:
            if delay_seconds := self.kill[2]:
                threading.Timer(delay_seconds, self._kill_process).start()
            else:
                self._kill_process()
        if is_write and self.read_only and name.startswith(self.read_only) and not Path(name).is_dir():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), name)
        if is_write and self.disk_full:
            self._limit_file_size(name)

    def _limit_file_size(self, name):
        """Allow the chosen write ten bytes, and later writes none. RLIMIT_FSIZE applies to root too."""
        phase, name_part, write_number = self.disk_full
        if self.matching_write_count == write_number:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        elif phase == self.phase and name_part in name:
            self.matching_write_count += 1
            if self.matching_write_count == write_number:
                limit = 10 + (Path(name).stat().st_size if Path(name).exists() else 0)
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    def _kill_process(self):
        os.kill(os.getpid(), signal.SIGKILL)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self):
        self.phase = "generation"
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self):
        self.phase = "recording"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self):
        self.phase = "report"
        return (yield)

    def pytest_unconfigure(self):
        if self.kill:  # the chosen event did not occur
            self._kill_process()
        print(f"event counts: {json.dumps(self.event_counts)}", flush=True)


def _serve_forks():
    """For each line on stdin, a list of runs: start them concurrently, and print their outputs and exit statuses."""
    for module in pkgutil.walk_packages(pytest_modeleval.__path__, "pytest_modeleval."):
        if ".worker_process." not in module.name:
            importlib.import_module(module.name)
    for name in _PRELOADED_LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # a collection in a child would otherwise copy every page
    for line in sys.stdin:
        children = [_fork_pytest(**options) for options in json.loads(line)]
        results = [(pipe.read(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) for pid, pipe in children]
        print(json.dumps(results), flush=True)


def _fork_pytest(directory, environment, arguments, fault):
    read_descriptor, write_descriptor = os.pipe()
    if pid := os.fork():
        os.close(write_descriptor)
        return pid, os.fdopen(read_descriptor, errors="replace")
    try:
        signal.alarm(120)  # so that a hang fails its test
        for descriptor in (1, 2):
            os.dup2(write_descriptor, descriptor)
        os.chdir(directory)
        os.environ.update(environment)
        sys.dont_write_bytecode = True
        injector = FaultInjector(**fault)
        sys.addaudithook(injector.handle_audit_event)
        # -s: pytest's output capturing needs disk space.
        status = pytest.main([*arguments, *DISABLED_PLUGIN_ARGUMENTS, "-s", "--assert=plain"], [injector])
        sys.stdout.flush()
        os._exit(status)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(70)


class ForkServer:
    """The client of the `process` that forks the runs."""

    def __init__(self, process):
        self._process = process

    def run_concurrently(self, project, *commands, **fault):
        """Run pytest once for each argument list in `commands`. `fault` has FaultInjector's parameters."""
        fault["root"] = os.path.commonpath([project.path, os.environ["MODELEVAL_CACHE_DIR"]])
        options = {"directory": str(project.path), "environment": dict(os.environ), "fault": fault}
        request = [options | {"arguments": arguments} for arguments in commands]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        results = json.loads(self._process.stdout.readline())
        return [Run(project, SimpleNamespace(stdout=output, stderr="", ret=status)) for output, status in results]

    def run(self, project, *arguments, **fault):
        """Run pytest with `arguments` and `fault`, and assert that it prints no traceback."""
        (run,) = self.run_concurrently(project, ["bench", *arguments], **fault)
        assert not any(text in run.output for text in ("Traceback", "INTERNALERROR", "OSError")), run.output
        return run


@contextlib.contextmanager
def start_fork_server():
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ForkServer(process)


if __name__ == "__main__":
    _serve_forks()
