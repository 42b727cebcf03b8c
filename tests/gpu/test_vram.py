"""VRAM, through complete runs on the real NVML, against processes that allocate known amounts. The GPU must be idle."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from fake_server import MIB, ScriptedResponse

from pytest_modeleval.system import gpu

list_real_devices = gpu._list_devices  # before conftest.py hides them
WEIGHTS_MB, SPIKE_MB, FOREIGN_MB = 1024, 512, 768
SERVER_MODULES = ("ollama.server", "llama_cpp.external_model")

pytestmark = pytest.mark.skipif(not list_real_devices(), reason="needs an NVIDIA GPU")


class CudaAllocator(subprocess.Popen):
    def __init__(self):
        command = [sys.executable, Path(__file__).parents[1] / "support" / "cuda_allocator.py"]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.allocate(0)

    def allocate(self, megabytes, seconds=0):
        print(megabytes, file=self.stdin, flush=True)
        assert self.stdout.readline() == "allocated\n"
        time.sleep(seconds)


@pytest.fixture
def server_process(monkeypatch, project, server):
    """The server's process: it takes WEIGHTS_MB when it warms up, and SPIKE_MB more for 200 ms of one request."""
    monkeypatch.setattr(gpu, "_list_devices", list_real_devices)
    with CudaAllocator() as server_process:
        for module in SERVER_MODULES:
            monkeypatch.setattr(f"pytest_modeleval.backends.{module}.find_server_pid", lambda *_: server_process.pid)
        server.script = {
            "warm-up": lambda _: server_process.allocate(WEIGHTS_MB) or ScriptedResponse(),
            "spike": lambda _: (
                server_process.allocate(WEIGHTS_MB + SPIKE_MB, 0.2)
                or server_process.allocate(WEIGHTS_MB)
                or ScriptedResponse(end_delay_seconds=0.1)
            ),
        }
        server.ps |= {"size": WEIGHTS_MB * MIB, "size_vram": WEIGHTS_MB * MIB}
        project.write_calibration("calm", "spike", "quiet")
        yield server_process


def get_vram_mb(run):
    return int(run.row["vram_resident_mb"]), int(run.row["vram_peak_mb"])


def test_the_peak_is_what_the_server_allocated_and_its_context(project, server, server_process, backend):
    if not (context := gpu.get_process_vram_bytes({server_process.pid})):
        pytest.skip("NVML gives no figure per process here")
    expected_mb = WEIGHTS_MB + context // MIB
    with CudaAllocator() as foreign:
        server.script["quiet"] = lambda _: foreign.allocate(FOREIGN_MB, 0.2) or ScriptedResponse()
        run = project.run()
    assert get_vram_mb(run) == pytest.approx(
        ({"ollama": WEIGHTS_MB, "llama.cpp": expected_mb}[backend], expected_mb + SPIKE_MB), abs=4
    )
    assert run.extras["vram_peak_method"] == "nvml_process"
    assert run.row["gpu"].startswith(gpu.describe_gpus()[0]["name"])


def test_cuda_and_nvml_report_the_same_uuid(monkeypatch):
    monkeypatch.setattr(gpu, "_list_devices", list_real_devices)
    assert gpu.query_cuda_uuids("0", "PCI_BUS_ID") == [gpu.list_gpu_uuids()[0][4:]]


def test_the_fallback_is_the_growth_of_the_device(project, server_process, monkeypatch):
    monkeypatch.setattr(gpu, "get_process_vram_bytes", lambda *_: None)
    run = project.run()
    assert get_vram_mb(run) == pytest.approx((WEIGHTS_MB, WEIGHTS_MB + SPIKE_MB), abs=4)
    assert run.extras["vram_peak_method"] == "nvml_device_delta"
