"""Validate replies against a user's JSON Schema, in bounded time for any schema and any reply."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing.exceptions
import referencing.jsonschema
import regex

from pytest_modeleval.core import limits
from pytest_modeleval.scorers.text import REGEX_TIMEOUT_SECONDS, validate_repetition_count

# Keywords whose subschemas apply to the value itself, not to one of its items or properties.
_IN_PLACE_APPLICATORS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


def compile_schema(schema: Mapping[str, Any]) -> Callable[[Any], bool]:
    """Return a function that tests whether a value matches `schema`. That function may raise `TimeoutError`.

    Raise `ValueError` if `schema` is invalid, exceeds a limit or refers to another document.
    """
    validator_class = jsonschema.validators.validator_for(dict(schema), default=jsonschema.Draft202012Validator)
    try:
        validator_class.check_schema(dict(schema))
    except jsonschema.SchemaError as error:
        raise ValueError(f"at {error.json_path}: {error.message}") from None
    except RecursionError, OverflowError:
        raise ValueError("a `pattern` nests too deeply or has too many repetitions; simplify it") from None
    for pattern in _find_strings(schema, "pattern"):
        validate_repetition_count(pattern)
    _validate_references(schema)
    bounded_keywords = {"pattern": _validate_pattern, "uniqueItems": _validate_unique_items}
    bounded_class = jsonschema.validators.extend(validator_class, bounded_keywords)  # type: ignore[no-untyped-call]
    # With `$schema`, a $ref to the root would select the library's validator class again.
    schema_without_dialect = {key: value for key, value in schema.items() if key != "$schema"}
    # An empty registry prevents network requests.
    validator = bounded_class(schema_without_dialect, registry=referencing.Registry())

    def matches_schema(value: Any) -> bool:
        try:
            return bool(validator.is_valid(value))
        except OverflowError:  # `multipleOf` with a number outside the range of a float
            return False

    return matches_schema


def _find_strings(schema: Mapping[str, Any], key: str) -> list[str]:
    """Return the string values of `key` at any depth of `schema`."""
    literals = re.findall(rf'"{re.escape(key)}": ("(?:[^"\\]|\\.)*+")', json.dumps(schema))
    return list(map(json.loads, literals))


def _validate_references(schema: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a `$ref` in `schema` is external or cyclic, or if its expansion exceeds a limit."""
    resolver = referencing.Registry().resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
    targets = {}
    for reference in _find_strings(schema, "$ref"):
        try:
            targets[reference] = resolver.lookup(reference).contents
        except referencing.exceptions.Unresolvable:
            cause = f'a $ref must point into the schema itself, and "{reference}" does not'
            raise ValueError(f"{cause}; define its target under $defs") from None
    level = list(targets.values())
    subschema_count = 0
    for _ in range(limits.MAX_DEPTH):
        level = [*_list_in_place_subschemas(parent, targets) for parent in level if isinstance(parent, dict)]
        subschema_count += len(level)
        if subschema_count > limits.MAX_VALUE_COUNT:
            cause = f"its $refs expand to more than the limit of {limits.MAX_VALUE_COUNT:,} schemas"
            raise ValueError(f"{cause}; use fewer nested $refs")
    if level:
        raise ValueError(f"a $ref refers to itself, or {limits.DEPTH_EXCEEDED_MESSAGE}")


def _list_in_place_subschemas(schema: Mapping[str, Any], targets: Mapping[str, Any]) -> Iterator[Any]:
    if isinstance(reference := schema.get("$ref"), str):
        yield targets[reference]
    for value in (schema[key] for key in _IN_PLACE_APPLICATORS if key in schema):
        yield from value if isinstance(value, list) else [value]


def _validate_pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Implement `pattern` with a timeout."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=REGEX_TIMEOUT_SECONDS):
        yield jsonschema.ValidationError("does not match the pattern")


def _validate_unique_items(_: Any, is_required: bool, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Implement `uniqueItems` in linear time. The library compares every pair of objects."""
    if is_required and isinstance(value, list) and len(set(map(_make_hashable, value))) < len(value):
        yield jsonschema.ValidationError("has a duplicate item")


def _make_hashable(value: Any) -> Hashable:
    """Return a key for `value` with JSON Schema's equality: 1 equals 1.0 and does not equal true."""
    if isinstance(value, dict):
        return frozenset((key, _make_hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return list, *map(_make_hashable, value)
    return isinstance(value, bool), value
