"""Validate the extras of a stored result, so that an invalid value is reported with its file and line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_modeleval.analysis.comparison import Comparison
from pytest_modeleval.core.errors import InputError, format_validation_error
from pytest_modeleval.core.extras import ResultExtras
from pytest_modeleval.core.limits import MAX_INTEGER


def validate_extras(extras: Mapping[str, Any], path: Path, line_number: int, *parent_keys: str) -> None:
    """Raise an InputError for line `line_number` of `path` if a known key of `extras` has an invalid value.

    The error names the key, preceded by `parent_keys`.
    """
    try:
        ResultExtras.model_validate(extras)
        if "gate" in extras:
            parent_keys = *parent_keys, "gate"
            Comparison.model_validate(extras["gate"])
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        cause = format_validation_error({**error, "loc": (*parent_keys, *error["loc"])})
        raise InputError(path, line_number, cause) from None
    for key, value in extras.get("gate", {}).items():
        if not _is_in_range(value):
            cause = f"{'.'.join((*parent_keys, key))}: expected a number from {-MAX_INTEGER} to {MAX_INTEGER}"
            raise InputError(path, line_number, cause)


def _is_in_range(value: object) -> bool:
    """Return whether no number in `value` is NaN or too large to format."""
    if isinstance(value, list):
        return all(map(_is_in_range, value))
    return not isinstance(value, int | float) or abs(value) <= MAX_INTEGER
