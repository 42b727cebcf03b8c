"""Measure the VRAM and the RAM of one model while it serves requests."""

import copy
import threading
from dataclasses import dataclass, field
from typing import Self

import psutil

from pytest_modeleval.core.model_info import RuntimeState
from pytest_modeleval.system import gpu

POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class MemoryUsage:
    """A model's memory in MiB. A metric that was not measured is None."""

    vram_resident_mb: int | None = None
    vram_peak_mb: int | None = None
    ram_peak_mb: int | None = None
    #: How each metric was read, for `extras_json`.
    methods: dict[str, str] = field(default_factory=dict)

    def drop_peaks(self) -> MemoryUsage:
        """Return a copy with only the resident VRAM."""
        methods = {name: method for name, method in self.methods.items() if "peak" not in name}
        return MemoryUsage(self.vram_resident_mb, methods=methods)

    def merge_peaks(self, earlier: MemoryUsage | None) -> MemoryUsage:
        """Return a copy whose peaks also cover the `earlier` measurement."""
        if not earlier:
            return self
        return copy.replace(
            self,
            vram_peak_mb=_get_peak(self.vram_peak_mb, earlier.vram_peak_mb),
            ram_peak_mb=_get_peak(self.ram_peak_mb, earlier.ram_peak_mb),
        )


class MemoryMonitor:
    """Poll the processes of `runtime_state` from a thread while the `with` block runs.

    `idle_bytes` is the VRAM that was in use just before the model was loaded, if that is known.
    """

    def __init__(self, runtime_state: RuntimeState, idle_bytes: int | None) -> None:
        self._state = runtime_state
        self._idle_bytes = idle_bytes
        self._pids = runtime_state.pids
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, name="modeleval-memory", daemon=True)
        self._initial_vram_bytes: int | None = None
        self._peak_vram_bytes: int | None = None
        self._peak_ram_bytes: int | None = None
        self._ram_lock = threading.Lock()
        self._is_ram_final = False

        self._vram_method: str | None = None
        if self._pids and runtime_state.on_gpu is not False:
            if gpu.get_process_vram_bytes(self._pids):
                self._vram_method = "nvml_process"
            elif runtime_state.on_gpu and idle_bytes is not None:
                # In a container NVML lists the host's pids, and some drivers report no memory per process.
                self._vram_method = "nvml_device_delta"

    def __enter__(self) -> Self:
        self._initial_vram_bytes = self._peak_vram_bytes = self._read_vram_bytes()
        self._peak_ram_bytes = self._read_ram_bytes()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._update_peaks()

    def read_usage(self) -> MemoryUsage:
        """Return the usage so far. Call this after each timed request.

        With a host prompt cache, which grows with every request, the first call ends the polling of RAM.
        """
        if self._state.has_host_cache and not self._is_ram_final:
            self._update_ram_peak()
            self._is_ram_final = True
        resident_bytes = self._state.vram_bytes or self._initial_vram_bytes
        peak_vram_bytes, peak_ram_bytes = self._peak_vram_bytes, self._peak_ram_bytes
        methods = {}
        if resident_bytes:
            methods["vram_resident_method"] = "server" if self._state.vram_bytes else str(self._vram_method)
        if peak_vram_bytes:
            methods["vram_peak_method"] = str(self._vram_method)
        if self._is_ram_final and peak_ram_bytes:
            methods["ram_peak_method"] = "first_request"
        return MemoryUsage(
            vram_resident_mb=_convert_to_mib(resident_bytes),
            vram_peak_mb=_convert_to_mib(peak_vram_bytes),
            ram_peak_mb=_convert_to_mib(peak_ram_bytes),
            methods=methods,
        )

    def _poll_until_stopped(self) -> None:
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            self._update_peaks()

    def _update_peaks(self) -> None:
        self._peak_vram_bytes = _get_peak(self._peak_vram_bytes, self._read_vram_bytes())
        self._update_ram_peak()

    def _update_ram_peak(self) -> None:
        ram_bytes = self._read_ram_bytes()
        with self._ram_lock:
            if not self._is_ram_final:
                self._peak_ram_bytes = _get_peak(self._peak_ram_bytes, ram_bytes)

    def _read_ram_bytes(self) -> int | None:
        try:
            return sum(process.memory_info().rss for process in self._state.processes) or None
        except psutil.Error:
            return None

    def _read_vram_bytes(self) -> int | None:
        if self._vram_method == "nvml_process":
            return gpu.get_process_vram_bytes(self._pids)
        if self._vram_method is None or self._idle_bytes is None:
            return None
        used_bytes = gpu.get_used_vram_bytes(self._state.gpu)
        return used_bytes - self._idle_bytes if used_bytes and used_bytes > self._idle_bytes else None


def _get_peak(first: int | None, second: int | None) -> int | None:
    """Return the larger reading, or None if either failed, because the failed one may have been the peak."""
    return None if first is None or second is None else max(first, second)


def _convert_to_mib(size_bytes: int | None) -> int | None:
    """Return None instead of 0."""
    return round((size_bytes or 0) / gpu.MIB) or None
