"""The subsets of JSON Schema that Anthropic and OpenAI enforce. Replies are validated against the original schema."""

import json
from collections.abc import Mapping
from typing import Any

_SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")
_ANTHROPIC_KEYWORDS = ("type", "enum", "const", "$ref", "required", "title", "description")
_ANTHROPIC_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_IGNORED_KEYWORDS = ("$schema", "$id", "$comment", "additionalProperties")
# These can allow keys that `properties` does not list, which `additionalProperties: false` would forbid.
_OPEN_OBJECT_KEYWORDS = ("patternProperties", "anyOf", "oneOf", "allOf", "then", "else", "dependentSchemas", "$ref")


class _InexpressibleSchemaError(Exception):
    pass


def convert_to_anthropic_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `schema` with closed objects, and with unsupported constraints moved into `description`.

    Return None if it has a value of any type or an object with arbitrary keys: closing that object would force `{}`.
    """
    try:
        return _convert_subschema(schema)
    except _InexpressibleSchemaError:
        return None


def _convert_subschema(schema: object) -> dict[str, Any]:
    if not isinstance(schema, Mapping):
        raise _InexpressibleSchemaError
    converted: dict[str, Any] = {}
    unsupported = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS:
            converted[keyword] = {name: _convert_subschema(child) for name, child in value.items()}
        elif keyword in ("anyOf", "oneOf", "allOf"):
            converted["allOf" if keyword == "allOf" else "anyOf"] = list(map(_convert_subschema, value))
        elif keyword == "items":
            converted[keyword] = _convert_subschema(value)
        elif _is_anthropic_keyword(keyword, value):
            converted[keyword] = value
        elif keyword not in _IGNORED_KEYWORDS:
            unsupported[keyword] = value
    if "anyOf" in converted:
        converted.pop("type", None)  # the API rejects `type` beside `anyOf`
    if _is_object(schema):
        if _needs_unlisted_keys(schema):
            raise _InexpressibleSchemaError
        converted = {"type": "object", **converted, "additionalProperties": False}
    has_type = converted.keys() & {"type", "enum", "const", "$ref", "anyOf", "allOf"}
    if not has_type or len(converted.get("allOf", ())) > 1:  # closed objects would exclude each other's keys
        raise _InexpressibleSchemaError
    if unsupported:
        constraints = json.dumps(unsupported, ensure_ascii=False)
        converted["description"] = f"{converted.get('description', '')} {constraints}".lstrip()
    return converted


def _is_anthropic_keyword(keyword: str, value: object) -> bool:
    return (
        keyword in _ANTHROPIC_KEYWORDS
        or (keyword == "format" and value in _ANTHROPIC_FORMATS)
        or (keyword == "minItems" and value in (0, 1))
    )


def _is_object(schema: Mapping[str, Any]) -> bool:
    types = schema.get("type")
    return "properties" in schema or "object" in (types if isinstance(types, list) else [types])


def _needs_unlisted_keys(schema: Mapping[str, Any]) -> bool:
    properties = schema.get("properties", {})
    return (
        schema.get("additionalProperties", not properties) is not False
        or any(name not in properties for name in schema.get("required", ()))
        or any(keyword in schema for keyword in _OPEN_OBJECT_KEYWORDS)
    )


def qualifies_for_strict_mode(schema: Mapping[str, Any]) -> bool:
    """Return whether `schema` is of an object, and every object in it is closed and requires all of its properties."""
    return schema.get("type") == "object" and _is_strict_subschema(schema)


def _is_strict_subschema(schema: object) -> bool:
    if not isinstance(schema, Mapping) or schema.keys() & {"oneOf", "allOf"}:
        return False
    if _is_object(schema) and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ())) != set(schema.get("properties", ()))
    ):
        return False
    children = [*schema.get(keyword, {}).values() for keyword in _SCHEMA_MAP_KEYWORDS]
    children += schema.get("anyOf", ())
    if "items" in schema:
        children.append(schema["items"])
    return all(map(_is_strict_subschema, children))
