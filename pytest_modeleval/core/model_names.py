"""Parse and normalize model tags."""

import re
from pathlib import PurePosixPath


def normalize_tag(tag: str) -> str:
    """Return the canonical form of `tag`, which is equal for all tags that Ollama resolves to one model."""
    tag = tag.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return tag if ":" in tag.rpartition("/")[2] else f"{tag}:latest"


def normalize_served_name(name: str) -> str:
    """Return the model name or path `name` in lower case, without its directory and its `.gguf` suffix."""
    return PurePosixPath(name.lower()).name.removesuffix(".gguf")


def parse_quantization_bits(quantization: str) -> int | None:
    """Return the bits per weight that `quantization` names, such as 4 for `Q4_K_M`, or None."""
    match = re.search(r"(?i)(?:q|fp?|int)(\d{1,9})", quantization)
    return int(match[1]) if match else None


def is_cloud_tag(tag: str) -> bool:
    """Return whether `tag` names a model that Ollama forwards to its cloud service."""
    return tag.lower().endswith((":cloud", "-cloud"))
