import contextlib
import io
import subprocess
import threading

import pytest
from worker_probe import GPUS, simulate_gpus

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.engine.device_lock import acquire_device_lock
from pytest_modeleval.system.progress import Progress

# The lock only compares these URLs, and sends no request to them.
FIRST_URL, SECOND_URL = "http://127.0.0.1:1", "http://127.0.0.1:2"
FIRST_GPU = {"gpu": GPUS[0], "is_managed": True}


class LockContendedError(Exception):
    pass


class NonBlockingStream(io.StringIO):
    """A progress stream that raises when the lock reports that it is waiting."""

    def write(self, text):
        raise LockContendedError(text)


@pytest.fixture(autouse=True)
def _simulate_gpus(monkeypatch):
    simulate_gpus(monkeypatch)
    monkeypatch.setattr("pytest_modeleval.engine.device_lock.LOCK_MESSAGE_DELAY_SECONDS", 0)


def lock_device(gpu=None, endpoint=None, is_managed=False, stream=None):
    settings = Settings(candidates="unused", datasets="unused", gpu=gpu, endpoint=f"{FIRST_URL},{SECOND_URL}")
    candidate = Candidate(tag="m", name="m", endpoint=endpoint)
    return acquire_device_lock(candidate, is_managed, settings, Progress(stream or NonBlockingStream()))


def is_blocked_by(holder, waiter):
    with lock_device(**holder):
        try:
            with lock_device(**waiter):
                return False
        except LockContendedError:
            return True


@pytest.mark.parametrize(
    ("first", "second", "is_exclusive"),
    [
        (FIRST_GPU, {"gpu": GPUS[1], "is_managed": True}, False),
        (FIRST_GPU, FIRST_GPU, True),
        (FIRST_GPU, {"is_managed": True}, True),
        (FIRST_GPU, {"gpu": GPUS[1]}, True),
        ({"endpoint": FIRST_URL}, {"endpoint": SECOND_URL}, False),
        ({"endpoint": FIRST_URL}, {"endpoint": FIRST_URL}, True),
        ({"endpoint": FIRST_URL}, {"endpoint": "http://localhost:3"}, True),
        ({"endpoint": "http://far.invalid:1"}, {"is_managed": True}, False),
    ],
)
def test_distinct_devices_are_independent_and_a_host_lock_excludes_them_all(first, second, is_exclusive):
    assert is_blocked_by(first, second) == is_blocked_by(second, first) == is_exclusive


@pytest.mark.parametrize(
    ("visible_devices", "is_exclusive"),
    [((None, None), True), (("0", "1"), False), (("0", "GPU-aa11"), True), (("0,1", "1"), True)],
)
def test_local_servers_are_exclusive_unless_their_gpus_differ(monkeypatch, visible_devices, is_exclusive):
    with contextlib.ExitStack() as stack:
        pids = {}
        for url, value in zip((FIRST_URL, SECOND_URL), visible_devices, strict=True):
            variables = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
            pids[url] = stack.enter_context(subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=variables)).pid
        monkeypatch.setattr("pytest_modeleval.engine.device_lock.find_server_pid", lambda url, _: pids[url])
        first, second = {"endpoint": FIRST_URL}, {"endpoint": SECOND_URL}
        assert is_blocked_by(first, second) == is_blocked_by(second, first) == is_exclusive


def test_worker_with_a_gpu_that_waits_for_an_external_ollama_suggests_managed():
    expects_hint = pytest.raises(LockContendedError, match="--modeleval-managed")
    with lock_device(gpu=GPUS[0]), expects_hint, lock_device(gpu=GPUS[1]):
        pass


def test_contending_host_and_gpu_locks_are_exclusive_and_all_acquired():
    holders, conflicts, finished = [], [], []
    gpus = [None, *GPUS[:2]] * 2
    start = threading.Barrier(len(gpus))

    def acquire_repeatedly(gpu):
        start.wait()
        for _ in range(3):
            with lock_device(gpu, is_managed=True, stream=io.StringIO()):
                holders.append(gpu)
                threading.Event().wait(0.005)  # lets the other threads try to acquire their locks
                snapshot = list(holders)
                if len(snapshot) > 1 and (None in snapshot or len(set(snapshot)) < len(snapshot)):
                    conflicts.append(snapshot)
                holders.remove(gpu)
        finished.append(gpu)

    threads = [threading.Thread(target=acquire_repeatedly, args=(gpu,), daemon=True) for gpu in gpus]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (conflicts, len(finished)) == ([], 6)
