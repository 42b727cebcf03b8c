"""The worker process of the mobile set under pytest-timeout and warning filters."""

import signal

import pytest

from pytest_modeleval.suites.mobile.worker import Worker

SERVICE = """
import os, signal, time, warnings

class Service:
    def interrupt(self):
        os.kill(os.getppid(), signal.SIGUSR1)
        while not os.path.exists(__file__ + ".interrupted"):
            time.sleep(0.005)

    def warn(self):
        warnings.warn("old")
        return "warned"
"""


@pytest.fixture
def call_service(tmp_path):
    """Yield a function that calls a method of the service in a worker process, as a BFCL sample does."""
    package = tmp_path / "bfcl_eval/eval_checker/multi_turn_eval/func_source_code"
    package.mkdir(parents=True)
    (package / "service.py").write_text(SERVICE)
    worker = Worker("simulators", {"SIMULATORS": str(tmp_path)})

    def call_method(method):
        worker("begin_attempt", {"Service": "service"}, {})
        return worker("run_calls", [[method, {}]])

    def fail_test(*_):
        (package / "service.py.interrupted").touch()
        pytest.fail("Timeout")

    previous_handler = signal.signal(signal.SIGUSR1, fail_test)
    yield call_method
    worker.close()
    signal.signal(signal.SIGUSR1, previous_handler)


def test_reply_to_an_interrupted_call_does_not_reach_the_next_sample(call_service):
    with pytest.raises(pytest.fail.Exception):
        call_service("interrupt")
    assert call_service("warn") == ["warned"]


def test_warning_in_the_worker_is_not_an_error(call_service, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    assert call_service("warn") == ["warned"]
