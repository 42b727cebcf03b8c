"""llama-server's `/props` endpoint, which both the llama.cpp backend and the hosted backends read."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode


def get_props_path(tag: str) -> str:
    """Return the path of the properties of model `tag`. A router needs the query, and a plain server ignores it."""
    return f"/props?{urlencode({'model': tag})}"


def get_context_per_slot(properties: Mapping[str, Any]) -> int | None:
    """Return the context length of one slot in tokens, or None if `properties` does not report it."""
    return properties.get("default_generation_settings", {}).get("n_ctx") or None
