"""A fake NVML with two GPUs, for in-process runs."""

import threading
from types import SimpleNamespace

import pynvml
from fake_server import MIB

from pytest_modeleval.system import gpu, memory_monitor

FOREIGN_PID = 2**22 + 1  # above any real pid
_LIST_DEVICES = gpu._list_devices.__wrapped__
_DEADLOCK_TIMEOUT_SECONDS = 30


class FakeNvml:
    """Replaces `pynvml` until `monkeypatch` is undone. A device handle is its index."""

    NVMLError = pynvml.NVMLError
    NVML_ERROR_NOT_SUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED

    def __init__(self, monkeypatch):
        self.used_mb = [{FOREIGN_PID: 9000}, {FOREIGN_PID: 500}]  # by pid, for each GPU
        self.reports_process_memory = True
        self.has_failed = False
        self.is_installed = True
        self._poll_count = 0
        self._poll_condition = threading.Condition()
        update_peaks = memory_monitor.MemoryMonitor._update_peaks

        def count_poll(monitor):
            update_peaks(monitor)
            with self._poll_condition:
                self._poll_count += 1
                self._poll_condition.notify_all()

        monkeypatch.setattr(gpu, "pynvml", self)
        monkeypatch.setattr(gpu, "_list_devices", _LIST_DEVICES)
        monkeypatch.setattr(gpu, "_SETTLE_INTERVAL_SECONDS", 0)
        monkeypatch.setattr(memory_monitor, "POLL_INTERVAL_SECONDS", 0.005)
        monkeypatch.setattr(memory_monitor.MemoryMonitor, "_update_peaks", count_poll)

    def wait_for_poll(self):
        """Block until the memory monitor has completed a poll that started after this call."""
        with self._poll_condition:
            target_count = self._poll_count + 2
            assert self._poll_condition.wait_for(lambda: self._poll_count >= target_count, _DEADLOCK_TIMEOUT_SECONDS)

    def nvmlInit(self):
        if not self.is_installed:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def nvmlDeviceGetCount(self):
        return len(self.used_mb)

    def nvmlDeviceGetHandleByIndex(self, index):
        return index

    def nvmlDeviceGetMaxMigDeviceCount(self, _):
        return 0

    def nvmlDeviceGetName(self, index):
        return f"Card {index}"

    def nvmlDeviceGetUUID(self, index):
        return f"GPU-{index}"

    def nvmlSystemGetDriverVersion(self):
        return "600.1"

    def nvmlDeviceGetMemoryInfo(self, index):
        return SimpleNamespace(total=24000 * MIB, used=sum(self.used_mb[index].values()) * MIB)

    def nvmlDeviceGetComputeRunningProcesses(self, index):
        if self.has_failed:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return [
            SimpleNamespace(pid=pid, usedGpuMemory=size_mb * MIB if self.reports_process_memory else None)
            for pid, size_mb in dict(self.used_mb[index]).items()
        ]

    nvmlDeviceGetGraphicsRunningProcesses = nvmlDeviceGetComputeRunningProcesses
