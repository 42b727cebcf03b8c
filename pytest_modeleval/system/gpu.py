"""Query NVIDIA GPUs through NVML. A value that NVML cannot report is None, never 0.

A function that takes `gpu_uuid` covers that GPU, or all GPUs if it is None. A MIG instance counts as a GPU.
"""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import pynvml

MIB = 1 << 20
CUDA_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_CUDA_QUERY_TIMEOUT_SECONDS = 30
_SETTLE_INTERVAL_SECONDS = 0.25
_MAX_SETTLE_POLLS = 20


def _query(function: Callable[..., Any], *arguments: object) -> Any:
    """Return None on an NVML error, so that one failing GPU does not hide the others."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _query_each(function: Callable[..., Any], arguments: Iterable[object]) -> list[Any]:
    return [result for argument in arguments if (result := _query(function, argument)) is not None]


@functools.cache
def _list_devices() -> list[Any]:
    try:
        pynvml.nvmlInit()
        parents = _query_each(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    except pynvml.NVMLError:
        return []
    return [device for parent in parents for device in _list_mig_instances(parent) or [parent]]


def _list_mig_instances(parent: Any) -> list[Any]:
    """In MIG mode the parent's handle reports memory and processes only to a privileged user."""
    max_count = _query(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0
    return _query_each(lambda index: pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index), range(max_count))


def _select_devices(gpu_uuid: str | None) -> list[Any]:
    return [
        device for device in _list_devices() if not gpu_uuid or _query(pynvml.nvmlDeviceGetUUID, device) == gpu_uuid
    ]


def describe_gpus(gpu_uuid: str | None = None) -> list[dict[str, Any]]:
    """Return the name and the total memory in MiB of each GPU."""
    return _query_each(
        lambda device: {"name": pynvml.nvmlDeviceGetName(device), "memory_mb": _get_total_mb(device)},
        _select_devices(gpu_uuid),
    )


def _get_total_mb(device: Any) -> int | None:
    memory = _query(pynvml.nvmlDeviceGetMemoryInfo, device)
    return None if memory is None else int(memory.total // MIB)


def has_unified_memory(gpu_uuid: str | None) -> bool:
    """Return whether the GPU shares the system's RAM, for which NVML rejects a memory query as not supported."""
    for device in _select_devices(gpu_uuid):
        try:
            pynvml.nvmlDeviceGetMemoryInfo(device)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
                return True
    return False


def get_driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if there is no GPU."""
    try:
        return str(pynvml.nvmlSystemGetDriverVersion()) if _list_devices() else None
    except pynvml.NVMLError:
        return None


def get_process_vram_bytes(pids: Collection[int], gpu_uuid: str | None = None) -> int | None:
    """Return the VRAM that the processes `pids` use."""
    total_bytes = 0
    for device in _select_devices(gpu_uuid):
        # A Vulkan build is a graphics process, and one process can be on both lists.
        processes = [
            *(_query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, device) or ()),
            *(_query(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()),
        ]
        bytes_by_pid = {process.pid: process.usedGpuMemory or 0 for process in processes if process.pid in pids}
        total_bytes += sum(bytes_by_pid.values())
    return total_bytes or None


def _query_memory(gpu_uuid: str | None) -> list[Any]:
    return _query_each(pynvml.nvmlDeviceGetMemoryInfo, _select_devices(gpu_uuid))


def get_used_vram_bytes(gpu_uuid: str | None) -> int | None:
    """Return the VRAM that all processes use."""
    readings = _query_memory(gpu_uuid)
    return sum(reading.used for reading in readings) if readings else None


def get_free_vram_bytes(gpu_uuid: str | None) -> int | None:
    """Return the free VRAM of `gpu_uuid`, or else the total of the GPUs that a managed server can use."""
    visible_uuids = [gpu_uuid] if gpu_uuid else list_visible_gpus(os.environ)
    if visible_uuids and visible_uuids[0].startswith("MIG-"):  # CUDA gives a process one instance
        visible_uuids = visible_uuids[:1]
    readings = [*_query_memory(uuid) for uuid in visible_uuids]
    return sum(reading.total - reading.used for reading in readings) if readings else None


def wait_for_stable_vram_bytes(gpu_uuid: str | None) -> int | None:
    """Return the used VRAM once it has stopped falling. The driver frees memory some time after a process exits."""
    used_bytes = get_used_vram_bytes(gpu_uuid)
    for _ in range(_MAX_SETTLE_POLLS):
        if used_bytes is None:
            break
        time.sleep(_SETTLE_INTERVAL_SECONDS)
        previous_bytes, used_bytes = used_bytes, get_used_vram_bytes(gpu_uuid)
        if used_bytes is not None and used_bytes >= previous_bytes:
            break
    return used_bytes


def list_gpu_uuids() -> list[str]:
    """Return the UUIDs of all GPUs, in NVML's order."""
    return _query_each(pynvml.nvmlDeviceGetUUID, _list_devices())


def list_visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """Return the UUIDs of the GPUs that CUDA shows to a process with `environment`."""
    all_uuids = list_gpu_uuids()
    if CUDA_VISIBLE_DEVICES not in environment:
        return all_uuids
    entries = [entry.strip() for entry in environment[CUDA_VISIBLE_DEVICES].split(",")]
    if any(map(str.isdecimal, entries)) and _may_differ_from_cuda_order():
        cuda_uuids = query_cuda_uuids(
            environment[CUDA_VISIBLE_DEVICES], environment.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
        )
        if cuda_uuids is not None:
            by_suffix = {uuid[4:]: uuid for uuid in all_uuids}  # without "GPU-" or "MIG-"
            return [by_suffix[suffix] for suffix in cuda_uuids if suffix in by_suffix]
    visible_uuids = []
    for entry in entries:
        matches = [
            uuid
            for index, uuid in enumerate(all_uuids)
            if entry == str(index) or (entry.startswith(("GPU-", "MIG-")) and uuid.startswith(entry))
        ]
        if len(matches) != 1:  # CUDA also stops at an entry that does not identify exactly one GPU
            break
        visible_uuids += matches
    return list(dict.fromkeys(visible_uuids))


def _may_differ_from_cuda_order() -> bool:
    """NVML orders by PCI bus. CUDA puts the fastest model first by default, and does not number MIG instances."""
    model_names = {description["name"] for description in describe_gpus()}
    return len(model_names) > 1 or any(uuid.startswith("MIG-") for uuid in list_gpu_uuids())


@functools.cache
def query_cuda_uuids(visible_devices: str, device_order: str) -> list[str] | None:
    """Return the unprefixed UUIDs that CUDA lists under these settings, or None if its driver fails.

    It runs in a subprocess, because CUDA reads its environment once per process.
    """
    command = [sys.executable, "-I", str(Path(__file__).with_name("cuda_devices.py"))]
    environment = os.environ | {CUDA_VISIBLE_DEVICES: visible_devices, "CUDA_DEVICE_ORDER": device_order}
    try:
        return subprocess.check_output(
            command, env=environment, text=True, stderr=subprocess.DEVNULL, timeout=_CUDA_QUERY_TIMEOUT_SECONDS
        ).split()
    except OSError, subprocess.SubprocessError:
        return None
