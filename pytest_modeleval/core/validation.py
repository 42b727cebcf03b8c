"""Pydantic field types and validators shared by the options, the configuration files and the datasets."""

import ast
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import format_unknown_name, format_validation_error
from pytest_modeleval.core.formatting import normalize_unicode

#: The keys and list indexes that lead to a value in a document.
type KeyPath = Sequence[str | int]
#: Creates the exception for an invalid value, from its key path and the cause.
type ErrorFactory = Callable[[KeyPath, str], Exception]

ENGLISH = "en"
LANGUAGE_CODE_PATTERN = re.compile(rf"(?!.{{{limits.MAX_NAME_CHARACTERS + 1}}})[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)?")
# The characters that are valid in both a node id and a -k expression.
_MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9:/._+-]*")
# Azure's version parameter. Any other query string could contain an API key.
_API_VERSION_QUERY = re.compile(r"api-version=(\d{4}-\d\d-\d\d(-preview)?|preview|latest|v1)", re.ASCII)
_MAX_FILE_NAME_BYTES = 255
_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_STRING_ARRAY = re.compile(rf"\[(?:(?:{_STRING_LITERAL})\s+)+(?:{_STRING_LITERAL})\]")


class StrictModel(BaseModel):
    """Base class of the models that validate user-written keys. Rejects unknown keys and oversized integers."""

    # defer_build saves startup time, because a run uses only a few of the subclasses.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        """Run before field validation, which would report a misspelled key as a missing one."""
        known_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key in known_keys:
                continue
            if known_keys:
                cause = format_unknown_name("key", str(key), known_keys)
            else:
                cause = f"unknown key {key!r}; no options are accepted here, so remove it"
            raise PydanticCustomError("unknown_key", "{cause}", {"key": key, "cause": cause})
        return data

    @field_validator("*")
    @classmethod
    def _validate_integer_range(cls, value: Any) -> Any:
        if isinstance(value, int) and abs(value) > limits.MAX_INTEGER:
            # The message omits the value, because Python cannot format an integer with thousands of digits.
            raise ValueError(f"is larger than the limit of {limits.MAX_INTEGER}; use a smaller integer")
        return value


def validate_model[M: BaseModel](model: type[M], data: object, make_error: ErrorFactory, **context: Any) -> M:
    """Validate `data` as `model`, and raise `make_error(key_path, cause)` for the first error.

    `context` is passed to the model's validators.
    """
    try:
        return model.model_validate(data, context=context)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        key_path = list(error["loc"])
        if error["type"] == "unknown_key":
            key_path.append(error["ctx"]["key"])
        raise make_error(key_path, format_validation_error(error)) from None


@functools.lru_cache(1024)
def normalize_field_name(name: str) -> str:
    """Return `name` in lower case and in Unicode NFC, with an underscore for each run of whitespace."""
    return "_".join(normalize_unicode(name).lower().split())


def parse_collection(value: Any) -> Any:
    """Parse a string that contains a list or an object, as JSON or as the Python literal that pandas writes.

    Return any other `value` unchanged. Raise `LimitExceededError` if the string exceeds a limit.
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _parse_python_literal):
        try:
            return limits.parse_with_depth_limit(parse, value)
        except limits.LimitExceededError:
            raise
        except ValueError, SyntaxError, TypeError, MemoryError:
            continue
    return value


def _parse_python_literal(text: str) -> Any:
    if len(text) > limits.MAX_PYTHON_LITERAL_CHARACTERS:
        raise limits.LimitExceededError(
            f"has {len(text):,} characters, and the limit for a Python literal is "
            f"{limits.MAX_PYTHON_LITERAL_CHARACTERS:,}; write it as JSON"
        )
    text = normalize_unicode(text.strip())
    if _NUMPY_STRING_ARRAY.fullmatch(text):  # it has no commas, so Python would concatenate its strings
        text = f"[{','.join(re.findall(_STRING_LITERAL, text))}]"
    with warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text)))


def coerce_to_list(value: Any) -> Any:
    """Return `value` as a list: parse a string that contains a list, and wrap a single value in one."""
    if isinstance(parsed := parse_collection(value), list):
        return parsed
    return [value] if isinstance(value, str | int | float | dict) else value


def _split_at_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _validate_language(code: str) -> str:
    if not LANGUAGE_CODE_PATTERN.fullmatch(code):
        raise ValueError(f"{code!r} is not a language code such as en or pt-BR")
    return code


def validate_model_name(name: str) -> str:
    """Return `name` if it is valid in a node id and as a directory name; otherwise raise `ValueError`."""
    if not _MODEL_NAME_PATTERN.fullmatch(name):
        raise ValueError(f"{name!r} must start with a letter or digit and contain only letters, digits and : / . _ + -")
    if len(name) > limits.MAX_MODEL_NAME_CHARACTERS:
        raise ValueError(
            f"'{name[:20]}...' has {len(name)} characters, and the limit is {limits.MAX_MODEL_NAME_CHARACTERS}; "
            "use a shorter name"
        )
    return validate_path_component(name)


def validate_path_component(text: str) -> str:
    """Return `text` if the plugin or a server can safely use it in a path or as a command-line argument.

    Otherwise raise `ValueError`.
    """
    if re.match(r"-+\w", text):
        raise ValueError(f"{text!r} could be parsed as a command-line flag; remove the leading '-'")
    if text.startswith(("/", "\\")) or ".." in re.split(r"[/\\:]", text):
        raise ValueError(f"{text!r} could point outside its directory; remove '..' and any leading slash")
    return text


def expand_path(text: object) -> Path:
    """Return `text` as a path with `~` expanded. Raise `ValueError` if no file can have that path."""
    try:
        path = Path(str(text)).expanduser()
    except RuntimeError:
        raise ValueError(f"{text!r} starts with the home directory of an unknown user; write the full path") from None
    if "\0" in str(path):
        raise ValueError(f"{text!r} is not a valid path; remove the NUL character")
    if any(len(os.fsencode(part)) > _MAX_FILE_NAME_BYTES for part in path.parts):
        raise ValueError(f"{text!r} is not a valid path; shorten each name in it to {_MAX_FILE_NAME_BYTES} bytes")
    return path


def _validate_url(url: str) -> str:
    """Return `url` with a scheme and without a trailing slash. Errors omit it, because it may contain a secret."""
    url = url.strip()
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if "@" in parts.netloc or (parts.query and not _API_VERSION_QUERY.fullmatch(parts.query)):
        raise ValueError("a URL must not contain a password or key; name an environment variable in api_key_env")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL such as http://localhost:11434")
    return parts._replace(path=parts.path.rstrip("/")).geturl()


LowercaseString = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
ModelName = Annotated[str, AfterValidator(validate_model_name)]
Url = Annotated[str, AfterValidator(_validate_url)]
Language = Annotated[str, AfterValidator(_validate_language)]

# Each of these accepts a list or a comma-separated string.
_CommaSeparated = BeforeValidator(_split_at_commas)
ModelNames = Annotated[tuple[ModelName, ...], _CommaSeparated]
TaskNames = Annotated[tuple[LowercaseString, ...], _CommaSeparated]
FieldNames = Annotated[tuple[Annotated[str, AfterValidator(normalize_field_name)], ...], _CommaSeparated]
Languages = Annotated[tuple[Annotated[LowercaseString, AfterValidator(_validate_language)], ...], _CommaSeparated]
