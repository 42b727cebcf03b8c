"""Estimate how many slots of a managed server fit in the free memory."""

import platform

import psutil

from pytest_modeleval.backends.weights.kv_cache import estimate_kv_cache_bytes
from pytest_modeleval.core.model_info import RuntimeState, Weights
from pytest_modeleval.system import gpu

_MAX_CPU_SLOTS = 4  # more gave no higher throughput
_USABLE_MEMORY_FRACTION = 0.5  # compute buffers also grow with the slots, and an embedder may be loaded later


def estimate_max_slots(weights: Weights | None, runtime_state: RuntimeState, slot_limit: int) -> int:
    """Return the slot count that fits, from 1 to `slot_limit`. `runtime_state` is that of the model with one slot."""
    if not (weights and runtime_state.num_ctx):
        return 1
    if runtime_state.gpu_fraction:  # more slots would move more layers to the CPU
        return 1
    if runtime_state.on_gpu is False:
        slot_limit = min(slot_limit, _MAX_CPU_SLOTS)
    slot_bytes = estimate_kv_cache_bytes(weights.metadata, runtime_state.num_ctx) or weights.size_bytes
    free_bytes = gpu.get_free_vram_bytes(runtime_state.gpu) if runtime_state.on_gpu else None
    if free_bytes is None:
        is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        if runtime_state.on_gpu and not (is_apple_silicon or gpu.has_unified_memory(runtime_state.gpu)):
            return 1  # free RAM is no estimate of a discrete GPU's free VRAM
        free_bytes = psutil.virtual_memory().available - weights.size_bytes  # mapped weights count as available
    additional_slot_count = int(free_bytes * _USABLE_MEMORY_FRACTION // slot_bytes)
    return max(1, min(slot_limit, 1 + additional_slot_count))
