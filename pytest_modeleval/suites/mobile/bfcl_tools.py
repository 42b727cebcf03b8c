"""Convert BFCL's function descriptions to tools in OpenAI's format."""

from collections.abc import Mapping
from typing import Any

from pytest_modeleval.core.chat import Message

_JSON_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def format_tool_name(name: str) -> str:
    """Return the tool name for the function `name`. A tool name cannot contain a dot."""
    return name.replace(".", "_")


def convert_to_tool(function: Mapping[str, Any]) -> Message:
    """Return `function` as a tool, with the text that BFCL's own harness adds to descriptions."""
    converted = {
        "name": format_tool_name(function["name"]),
        "description": f"{function['description']} Note that the provided function is in Python 3 syntax.",
        "parameters": _convert_schema(function["parameters"]),
    }
    return {"type": "function", "function": {**function, **converted}}


def _convert_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    type_name = schema.get("type", "any")
    converted = {**schema, "type": _JSON_SCHEMA_TYPES.get(type_name, type_name)}
    if "properties" in schema:
        converted["properties"] = {name: _convert_property(value) for name, value in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = _convert_schema(schema["items"])
    return converted


def _convert_property(schema: Mapping[str, Any]) -> dict[str, Any]:
    if schema.get("type") != "float":
        return _convert_schema(schema)
    return _convert_schema(schema) | {
        "description": f"{schema.get('description', '')} This is a float type value.",
        "format": "float",
    }
