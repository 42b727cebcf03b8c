"""Check whether a safetensors model and a quantization type can be imported, without reading any weights."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pytest_modeleval.core.errors import RunError, format_unknown_name
from pytest_modeleval.core.files import read_text

#: The small files that `require_convertible` reads.
CONFIG_FILES = ("config.json", "tokenizer_config.json")
GGUF_HINT = "use a published GGUF as the source, as in hf://OWNER/REPO-GGUF/FILE.gguf, or an Ollama tag"
#: The converter writes these itself. llama-quantize would write other bytes, and so change their digests.
CONVERTER_TYPES = ("f16", "f32", "bf16", "q8_0", "q4_k", "q4_k_m", "q4_k_s")
_LLAMA_QUANTIZE_TYPES = (
    *("q6_k", "q5_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_1", "q4_0", "q3_k", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
    *("iq4_nl", "iq4_xs", "iq3_m", "iq3_s", "mxfp4_moe", "tq2_0", "tq1_0", "q1_0"),
)
_IMPORTANCE_MATRIX_TYPES = ("q2_k_s", "iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s")
#: The pinned Ollama converts more, but to a layout that llama-server cannot load, so the result could not be checked:
#: it embeds a vision model's tensors, and has its own metadata for gpt-oss, OLMo 3, GLM-4 and Qwen3-Next.
_ARCHITECTURES = (
    "CohereForCausalLM",
    "DeepseekV3ForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Gemma3nForConditionalGeneration",
    "Gemma4ForCausalLM",
    "GemmaForCausalLM",
    "Lfm2ForCausalLM",
    "Lfm2MoeForCausalLM",
    "LlamaForCausalLM",
    "Ministral3ForCausalLM",
    "MixtralForCausalLM",
    "NemotronHForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
)
#: Values of `quant_method` whose tensors the converter reads.
_READABLE_QUANTIZATION_METHODS = ("fp8", "compressed-tensors")


def is_model_file(name: str) -> bool:
    """Return whether an import uses the file `name` of a safetensors model."""
    is_used = name.endswith((".json", ".safetensors")) or name in ("tokenizer.model", "chat_template.jinja")
    return is_used and "/" not in name


def require_known_quantization(quantization: str) -> None:
    """Raise RunError unless an import can produce the type `quantization`, which is in lower case."""
    if quantization in _IMPORTANCE_MATRIX_TYPES:
        raise RunError(f"quantization {quantization} needs an importance matrix; {GGUF_HINT}")
    if quantization not in (known_types := (*CONVERTER_TYPES, *_LLAMA_QUANTIZE_TYPES)):
        raise RunError(format_unknown_name("quantization", quantization, known_types))


def require_model_files(file_names: Collection[str]) -> None:
    """Raise RunError unless `file_names` has all that an import needs."""
    if not any(name.endswith(".safetensors") for name in file_names):
        raise RunError("it has no safetensors file; to use a GGUF, name its file as the source")
    for name in ("tokenizer.json", "config.json"):
        if name not in file_names:
            raise RunError(f"it has no {name}; {GGUF_HINT}")


def require_convertible(file_names: Collection[str], directory: Path) -> None:
    """Raise RunError unless the converter handles the model with `file_names`. `directory` holds its CONFIG_FILES."""
    config = _read_json_object(directory / "config.json")
    architectures = config.get("architectures")
    architecture = architectures[0] if architectures and isinstance(architectures, list) else None
    if architecture not in _ARCHITECTURES:
        raise RunError(f"its architecture {architecture} cannot be converted; {GGUF_HINT}")
    if architecture == "Phi3ForCausalLM" and not config.get("rope_scaling"):  # the converter writes empty tensors
        raise RunError(f"its architecture {architecture} cannot be converted without rope_scaling; {GGUF_HINT}")
    if isinstance(quantization_config := config.get("quantization_config"), dict):
        method = quantization_config.get("quant_method", "an unnamed method")
        if method not in _READABLE_QUANTIZATION_METHODS:
            raise RunError(f"its weights are already quantized with {method}; use the original model, or {GGUF_HINT}")
    if not _has_chat_template(file_names, directory):
        raise RunError("it has no chat template; use the model's instruct version")


def _has_chat_template(file_names: Collection[str], directory: Path) -> bool:
    if "chat_template.jinja" in file_names:
        return True
    name = "tokenizer_config.json"
    return name in file_names and bool(_read_json_object(directory / name).get("chat_template"))


def _read_json_object(path: Path) -> Mapping[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise RunError(f"its {path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RunError(f"its {path.name} is not a JSON object")
    return content
