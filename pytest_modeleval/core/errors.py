"""The error model: exceptions that are shown to users, and the `Failure` record that replaces a caught one."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

_MAX_CAUSE_CHARACTERS = 2000

#: `load`: fetching, starting or inspecting a model. `generate`: a request to it. `score`: a scorer, with its embedder
#: or judge. `judge`: fetching the judge, before the cell's first request.
type FailureStage = Literal["load", "generate", "score", "judge"]


class ModelevalError(Exception):
    """The base class of errors that are shown as a message with no traceback."""


class ConfigurationError(ModelevalError):
    """An option or a file is invalid. It is raised before any model loads."""


class InputError(ConfigurationError):
    """The file at `path` is invalid because of `cause`. `line` is None if the cause is not on one line."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        if len(cause) > _MAX_CAUSE_CHARACTERS:  # it quotes a long value
            excerpt_length = _MAX_CAUSE_CHARACTERS // 4
            cause = f"{cause[:excerpt_length]} ... {cause[-excerpt_length:]}"
        super().__init__(f"{path}:{line}: {cause}" if line else f"{path}: {cause}")
        self.line = line
        self.cause = cause


class FieldError(ModelevalError):
    """A sample's `field` is invalid. The dataset reader converts this to an `InputError` with the file and line."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(cause)
        self.field = field


class RunError(ModelevalError):
    """A server, scorer, judge or disk failed. This is not a failure of the model, so the cell has no accuracy."""

    #: The message without any text from a server, a model or user code, or None. It is shown for a private task.
    redacted_message: str | None = None

    def with_redacted_message(self, redacted_message: str | None = None) -> Self:
        """Set `redacted_message` and return this error. Omit the argument if the message quotes no external text."""
        self.redacted_message = redacted_message or str(self)
        return self


class TransientError(RunError):
    """A `RunError` after which the request can be retried."""

    #: The delay that the server requested.
    retry_after_seconds: float | None = None
    #: The request did not reach the model, so its prompt is not in the server's prompt cache.
    was_rejected = False
    #: The server reported a rate limit or an overload, so the retry needs a long backoff and less concurrency.
    is_rate_limit = False


class IsolationError(RunError):
    """The server may have used its prompt cache for an isolated request."""


class OptInRequiredError(ModelevalError):
    """The cell needs a download or a cloud service that the command line did not permit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """Why a cell has no accuracy. Unlike an exception, it has no traceback that could hold a sample."""

    kind: Literal["error", "skipped"] = "error"
    stage: FailureStage
    #: It may quote a private task.
    message: str = field(repr=False)
    redacted_message: str | None = None
    sample_id: str | None = None

    @classmethod
    def from_error(cls, error: ModelevalError, stage: FailureStage, sample_id: str | None = None) -> Self:
        """Record `error`, which was caught in `stage` while `sample_id`, if any, was being processed."""
        return cls(
            kind="skipped" if isinstance(error, OptInRequiredError) else "error",
            stage=stage,
            message=str(error),
            redacted_message=error.redacted_message if isinstance(error, RunError) else None,
            sample_id=sample_id,
        )

    def to_error(self) -> ModelevalError:
        """Return a new exception, for another cell that needs the resource that failed."""
        if self.kind == "skipped":
            return OptInRequiredError(self.message)
        error = RunError(self.message)
        error.redacted_message = self.redacted_message
        return error


def find_closest_match(name: str, known_names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the name in `known_names` that is most similar to `name`, ignoring case, if it reaches `cutoff`."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=cutoff)
    return names_by_lowercase[matches[0]] if matches else None


def format_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the message for a `name` that is not in `known_names`. `kind` is a noun such as "task"."""
    known_names = list(known_names)
    match = find_closest_match(name, known_names)
    hint = f"did you mean {match!r}?" if match else f"choose from {', '.join(known_names)}"
    return f"unknown {kind} {name!r}; {hint}"


def format_validation_error(error: Mapping[str, Any]) -> str:
    """Return the message for one pydantic `error`. It omits the value, which may be a secret."""
    message = str(error["msg"]).removeprefix("Value error, ")
    keys = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
    if error["type"] == "missing":
        return f"{'.'.join(keys)!r} is missing"
    if error["type"] == "unknown_key":
        return message
    if error["type"] in ("model_type", "dict_type"):
        message = "expected keys and values"
    return f"{'.'.join(keys)}: {message}" if keys else message


def make_option_error(error: ValidationError, prefix: str) -> ConfigurationError:
    """Return an error for the first invalid field in `error`, named as an option that starts with `prefix`."""
    first_error = error.errors()[0]
    option = prefix + str(first_error["loc"][0]).replace("_", "-")
    return ConfigurationError(format_validation_error({**first_error, "loc": [option]}))


def validate_record[T](adapter: TypeAdapter[T], value: object, path: Path, line: int | None) -> T:
    """Return `value` as validated by `adapter`, or raise an `InputError` for `path` and `line`."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise InputError(path, line, format_validation_error(error.errors()[0])) from None


def require_format_version(version: object, max_version: int, path: Path) -> None:
    """Raise an `InputError` unless the `version` of the file at `path` is an integer up to `max_version`."""
    if not isinstance(version, int):
        raise InputError(path, None, "has no format_version, so it was not written by pytest-modeleval")
    if version > max_version:
        raise InputError(path, None, f"has format version {version}; upgrade pytest-modeleval to read it")
