import pytest
from worker_probe import GPUS, simulate_gpus

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.plugin.worker_assignment import assign_workers


@pytest.mark.parametrize(
    ("hosts", "visible_devices", "expected"),
    [
        ("aaaa", None, [*GPUS, GPUS[0]]),
        ("abac", None, [GPUS[0], None, GPUS[1], None]),
        ("aa", "2, 0", [GPUS[2], GPUS[0]]),
        ("aaa", "GPU-cc,GPU-bb22,9,0", [GPUS[2], GPUS[1], GPUS[2]]),
        ("aa", "1", [None, None]),
        ("aa", "", [None, None]),
    ],
)
def test_visible_gpus_are_assigned_per_host(monkeypatch, hosts, visible_devices, expected):
    simulate_gpus(monkeypatch)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    settings = Settings(candidates="unused", datasets="unused")
    assert [assignment.apply_to_settings(settings).gpu for assignment in assign_workers(list(hosts))] == expected
