"""Describes the host and the hardware on which a model runs."""

import os
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from pytest_modeleval.core.hardware_info import HardwareInfo
from pytest_modeleval.core.model_info import ModelIdentity, RuntimeState
from pytest_modeleval.core.results import CLOUD_HOST
from pytest_modeleval.core.urls import is_loopback
from pytest_modeleval.system import gpu
from pytest_modeleval.system.host import get_cpu_name


def describe_hardware(identity: ModelIdentity, state: RuntimeState) -> HardwareInfo:
    """Return the hardware of the model with `identity`, whose server reports `state`."""
    gpu_names = [description["name"] for description in gpu.describe_gpus(state.gpu)]
    joined_gpu_names = " + ".join(gpu_names)
    remote_host = _get_remote_host(identity)
    # The gate compares this text with that of stored results.
    if remote_host:
        accelerator = remote_host
    elif state.is_hardware_unknown:
        accelerator = f"unknown, beside {' + '.join([get_cpu_name(), *gpu_names])}"
    elif state.on_gpu or (state.on_gpu is None and gpu.get_process_vram_bytes(state.pids)):
        accelerator = joined_gpu_names or f"the GPU beside {get_cpu_name()}"
    else:
        accelerator = f"{get_cpu_name()}, {state.threads or os.cpu_count()} threads"
    is_local_process = state.processes and not remote_host
    return HardwareInfo(
        accelerator=accelerator,
        gpu=joined_gpu_names if is_local_process and gpu_names else None,
        on_gpu=state.on_gpu,
        gpu_fraction=state.gpu_fraction,
        num_ctx=state.num_ctx,
        warnings=list(_list_warnings(state, has_gpu=bool(gpu_names))),
    )


def get_host_name(identity: ModelIdentity) -> str:
    """Return the `host` column for the model with `identity`."""
    return _get_remote_host(identity) or socket.gethostname()


def _get_remote_host(identity: ModelIdentity) -> str | None:
    if identity.cloud:
        return CLOUD_HOST
    return urlsplit(identity.url).hostname if identity.url and not is_loopback(identity.url) else None


def _list_warnings(state: RuntimeState, *, has_gpu: bool) -> Iterator[str]:
    if state.gpu_fraction:
        yield f"partly on the CPU: {state.gpu_fraction:.0%} of the model is in VRAM"
    yield from state.notes
    if state.on_gpu is False and state.processes and has_gpu:
        yield "ran on the CPU although this machine has a GPU"
    if state.gpu and gpu.get_process_vram_bytes(state.pids) != gpu.get_process_vram_bytes(state.pids, state.gpu):
        yield "the server ignored CUDA_VISIBLE_DEVICES and used another worker's GPU, so the timings may be too slow"
