"""Check a call's arguments against the values that BFCL accepts. The special cases reproduce BFCL's checker."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

#: A parameter may be omitted if its accepted values include this one.
_OPTIONAL = ""
_PYTHON_TYPES: Mapping[str, type] = {
    **{"string": str, "any": str, "integer": int, "float": float, "boolean": bool},
    **{"array": list, "tuple": list, "dict": dict},
}
#: By parameter name.
type AcceptedValues = Mapping[str, Sequence[Any]]


def is_checkable(parameters: Mapping[str, Any]) -> bool:
    """Return whether every property in the schema `parameters` has one of BFCL's types."""
    try:
        list(map(_get_schema_types, parameters["properties"].values()))
    except KeyError:
        return False
    return True


def _get_schema_types(schema: Mapping[str, Any]) -> tuple[type, type | None]:
    """Return the Python type for `schema`, and the type of its items if it is a list."""
    expected_type = _PYTHON_TYPES[schema["type"]]
    return expected_type, _PYTHON_TYPES[schema["items"]["type"]] if expected_type is list else None


def find_wrong_argument(
    arguments: Mapping[str, Any], parameters: Mapping[str, Any], accepted: AcceptedValues
) -> str | None:
    """Return the name of the first of `arguments` that is missing, not in `parameters`, or not `accepted`."""
    schemas = parameters["properties"]
    required_names = [
        *parameters.get("required", ()),
        *(name for name, values in accepted.items() if _OPTIONAL not in values),
    ]
    wrong_names = (
        name
        for name, value in arguments.items()
        if not (name in schemas and name in accepted and _is_accepted(value, schemas[name], accepted[name]))
    )
    return next((name for name in required_names if name not in arguments), next(wrong_names, None))


def _is_accepted(value: Any, schema: Mapping[str, Any], accepted: Sequence[Any]) -> bool:
    expected_type, item_type = _get_schema_types(schema)
    if expected_type is float and type(value) is int and value.bit_length() < 1000:
        value = float(value)
    if not _has_type(value, expected_type, accepted):
        return False
    if item_type and type(value) is list and not _items_have_type(value, item_type, accepted):
        return False
    # The accepted values may be variable names, or of another type than the schema's.
    if _get_accepted_type(accepted) not in (None, expected_type):
        return value in accepted
    if expected_type is dict:
        return any(_is_accepted_object(value, option) for option in accepted)
    if item_type is dict:
        return any(
            len(value) == len(option) and all(map(_is_accepted_object, value, option, strict=True))
            for option in accepted
        )
    if expected_type is list:
        return list(map(_normalize_value, value)) in [list(map(_normalize_value, option)) for option in accepted]
    return _normalize_value(value) in map(_normalize_value, accepted)


def _get_accepted_type(accepted: Sequence[Any]) -> type | None:
    return next((type(option) for option in accepted if option != _OPTIONAL), None)


def _has_type(value: Any, expected_type: type, accepted: Sequence[Any]) -> bool:
    return type(value) in (expected_type, _get_accepted_type(accepted))


def _items_have_type(items: Sequence[Any], expected_type: type, accepted: Sequence[Any]) -> bool:
    """The items of an optional list are not checked."""
    return any(
        type(option) is not list or all(_has_type(item, expected_type, option) for item in items) for option in accepted
    )


def _is_accepted_object(value: Any, accepted: Any) -> bool:
    """Check the object `value` against `accepted`, which lists the accepted values of each key."""
    if not (isinstance(value, dict) and isinstance(accepted, dict)):
        return False
    is_complete = all(key in value or _OPTIONAL in values for key, values in accepted.items())
    return is_complete and all(
        _normalize_value(item) in map(_normalize_value, accepted.get(key, ())) for key, item in value.items()
    )


def _normalize_value(value: Any) -> Any:
    return re.sub(r"[ ,./_*^-]", "", value).lower().replace("'", '"') if isinstance(value, str) else value
