"""The number of slots that fit in free memory."""

from types import SimpleNamespace

import pytest

from pytest_modeleval.backends.weights.capacity import estimate_max_slots
from pytest_modeleval.core.model_info import RuntimeState, Weights
from pytest_modeleval.system import gpu

#: The KV cache of one slot takes 576 MiB at num_ctx=4096.
METADATA = {
    "general.architecture": "qwen3",
    "qwen3.block_count": 36,
    "qwen3.attention.head_count_kv": 8,
    "qwen3.attention.key_length": 128,
    "qwen3.attention.value_length": 128,
}


@pytest.mark.parametrize(
    ("state_fields", "free_mb", "expected_slot_count"),
    [
        ({"on_gpu": True}, 20_000, 8),
        ({"on_gpu": True}, 2400, 3),
        ({"on_gpu": True}, 1000, 1),
        ({"on_gpu": True, "gpu_fraction": 0.9}, 20_000, 1),
        ({"on_gpu": False}, 20_000, 4),
        ({"on_gpu": False}, 3000, 1),
    ],
)
def test_the_slot_count_depends_on_free_memory(monkeypatch, state_fields, free_mb, expected_slot_count):
    monkeypatch.setattr(gpu, "get_free_vram_bytes", lambda _: free_mb * gpu.MIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free_mb * gpu.MIB))
    state = RuntimeState(num_ctx=4096, **state_fields)
    assert estimate_max_slots(Weights(2500 * gpu.MIB, METADATA), state, 8) == expected_slot_count
