"""Check whether a model's weights and its KV cache for 8K tokens fit a phone's memory."""

from typing import Any

lazy from gguf import LlamaFileType

from pytest_modeleval.backends.weights.kv_cache import estimate_kv_cache_bytes
from pytest_modeleval.core.model_info import Weights
from pytest_modeleval.suites.mobile.protocol import ADMISSION_BYTES, ADMISSION_TOKENS


def describe_weights(weights: Weights | None) -> dict[str, Any] | None:
    """Return the `admission` object of `extras_json` for `weights`. An unknown value is None."""
    if not weights:
        return None
    cache_bytes = estimate_kv_cache_bytes(weights.metadata, ADMISSION_TOKENS)
    fits = weights.size_bytes + (cache_bytes or 0) <= ADMISSION_BYTES
    return {
        "eligible": None if fits and cache_bytes is None else fits,
        "weights_bytes": weights.size_bytes,
        "cache_bytes": cache_bytes,
        "architecture": weights.metadata.get("general.architecture"),
        "quantization": _get_quantization_name(weights.metadata.get("general.file_type")),
    }


def _get_quantization_name(file_type: object) -> str | None:
    names = {member.value: member.name.partition("_")[2] for member in LlamaFileType if "_" in member.name}
    names[4] = "MXFP4"  # Ollama's own number
    return names.get(file_type) if isinstance(file_type, int) else None
