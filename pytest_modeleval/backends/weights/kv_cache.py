"""Estimate the KV cache memory that llama.cpp allocates for one context."""

import functools
import math
from collections.abc import Callable
from typing import Any

from pytest_modeleval.backends.weights.gguf_metadata import get_architecture_value

_F16_BYTES = 2
_F32_BYTES = 4
_BATCH_TOKENS = 512
_PADDING_TOKENS = 256
#: Every layer attends to the whole context, even if the file specifies a window.
_FULL_ATTENTION = {
    *("llama", "mistral3", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "phi2", "phi3", "gemma"),
    *("smollm3", "granite", "granitemoe", "stablelm", "starcoder2", "internlm2", "minicpm", "exaone", "glm4", "olmo"),
    *("ernie4_5", "hunyuan-dense", "nemotron", "falcon", "command-r"),
    *("nanbeige", "qwen25vl", "qwen3vlmoe", "olmoe", "phimoe", "ernie4_5-moe"),
    *("arcee", "bitnet", "chatglm", "openelm"),
}
#: Every n-th layer attends to the whole context, and the others use a sliding window.
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gpt-oss": 2, "gptoss": 2, "gemma3n": 5, "gemma3": 6, "cohere2": 4}
#: Only every n-th layer attends, and the others are recurrent.
_INTERLEAVED = {"qwen35", "qwen35moe", "qwen3next"}
#: A layer with no KV heads is recurrent.
_HYBRID = {"lfm2", "lfm2moe", "granitehybrid"}
#: Supported only if the file specifies no sliding window.
_WINDOWLESS = {"lfm2", "olmo2"}
_KNOWN_ARCHITECTURES = {
    *_FULL_ATTENTION,
    *_FULL_ATTENTION_PERIODS,
    *_INTERLEAVED,
    *_HYBRID,
    *_WINDOWLESS,
    "gemma4",
    "exaone4",
    "falcon-h1",
}
_GEMMA3N_CACHED_LAYERS = 20


def estimate_kv_cache_bytes(metadata: dict[str, Any], num_ctx: int) -> int | None:
    """Return the bytes of f16 keys and values for `num_ctx` tokens, plus recurrent state.

    Return None if the layout in the GGUF `metadata` is unknown or incomplete.
    """
    architecture = metadata.get("general.architecture")
    get_value = functools.partial(get_architecture_value, metadata)
    if architecture not in _KNOWN_ARCHITECTURES or get_value("attention.kv_lora_rank"):
        return None
    if architecture in _WINDOWLESS and get_value("attention.sliding_window"):
        return None
    if architecture == "exaone4" and get_value("block_count") == 64:  # only this size has a sliding window
        return None
    try:
        layer_count = (
            get_value("block_count")
            - (get_value("attention.shared_kv_layers") or 0)
            - (get_value("nextn_predict_layers") or 0)
        )
        if architecture == "gemma3n":
            layer_count = min(get_value("block_count"), _GEMMA3N_CACHED_LAYERS)
        total_bytes = sum(
            _estimate_layer_bytes(architecture, get_value, layer, num_ctx) for layer in range(layer_count)
        )
        if architecture == "falcon-h1":  # each layer has both attention and recurrent state
            total_bytes += layer_count * _estimate_state_bytes(architecture, get_value)
        return total_bytes * (get_value("num_loops") or 1) or None
    except TypeError, IndexError, ZeroDivisionError:  # a key is missing
        return None


def _estimate_layer_bytes(architecture: str, get_value: Callable[[str], Any], layer: int, num_ctx: int) -> int:
    def get_layer_value(key: str) -> Any:
        value = get_value(key)
        return value[layer] if isinstance(value, list) else value

    head_count = get_layer_value("attention.head_count_kv")
    head_count = get_layer_value("attention.head_count") if head_count is None else head_count
    is_recurrent = architecture in _INTERLEAVED and (layer + 1) % (get_value("full_attention_interval") or 4)
    if is_recurrent or head_count == 0:
        return _estimate_state_bytes(architecture, get_value)

    if architecture == "gemma4":
        is_sliding = get_value("attention.sliding_window_pattern")[layer]
    elif architecture in _FULL_ATTENTION_PERIODS and (
        architecture != "gemma3" or get_value("attention.sliding_window")
    ):
        period = get_value("attention.sliding_window_pattern")  # llama.cpp ignores an array here
        is_sliding = (layer + 1) % (period if isinstance(period, int) else _FULL_ATTENTION_PERIODS[architecture])
    else:
        is_sliding = False
    cell_count = min(num_ctx, get_value("attention.sliding_window") + _BATCH_TOKENS) if is_sliding else num_ctx
    lengths = (
        (is_sliding and get_value(f"attention.{part}_length_swa"))
        or get_value(f"attention.{part}_length")
        or get_value("embedding_length") // get_layer_value("attention.head_count")
        for part in ("key", "value")
    )
    padded_cell_count = math.ceil(cell_count / _PADDING_TOKENS) * _PADDING_TOKENS
    return int(padded_cell_count * head_count * sum(lengths) * _F16_BYTES)


def _estimate_state_bytes(architecture: str, get_value: Callable[[str], Any]) -> int:
    """Return the bytes of one layer's recurrent state, which do not depend on the context length."""
    if architecture.startswith("lfm2"):
        return int(_F32_BYTES * get_value("embedding_length") * (get_value("shortconv.l_cache") - 1))
    kernel_size, inner_size, group_count, state_size = (
        get_value(f"ssm.{key}") for key in ("conv_kernel", "inner_size", "group_count", "state_size")
    )
    convolution_size = (kernel_size - 1) * (inner_size + 2 * group_count * state_size)
    return int(_F32_BYTES * (convolution_size + state_size * inner_size))
