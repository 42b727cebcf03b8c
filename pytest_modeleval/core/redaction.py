"""Redact private tasks, of which only ids, hashes, extracted answers and scores may be stored or shown."""

from collections.abc import Callable
from dataclasses import replace

from pytest_modeleval.core.errors import ModelevalError, RunError
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import Attempt, Result

REDACTED_MESSAGE = "the details may quote a private task, and are withheld"
_MAX_ANSWER_CHARACTERS = 40  # a pattern can extract an entire reply


def redact_result(result: Result) -> Result:
    """Return `result` marked as private, without the text of its samples and replies."""
    if result.is_private:
        return result
    return replace(result.with_extras(private=True), samples=tuple(map(_redact_attempt, result.samples)))


def _redact_attempt(attempt: Attempt) -> Attempt:
    """Replace the reply by its short extracted answer, or else by its hash, so that the gate still detects a change."""
    answer = str(attempt.details.get("answer", ""))
    if attempt.reply and not 0 < len(answer) <= _MAX_ANSWER_CHARACTERS:
        answer = f"[private {compute_hash(attempt.reply)}]"
    return replace(attempt, reply=answer, thinking="", details={}, input=None, expected=None, baseline_reply=None)


def get_redacted_message(error: RunError) -> str:
    """Return the message of `error` without text from a server, a judge or user code, which may quote a sample."""
    return error.redacted_message or f"it failed; {REDACTED_MESSAGE}"


def call_without_traceback[T](is_private: bool, function: Callable[[], T]) -> T:
    """Return `function()`. If `is_private`, drop an exception's traceback, in which pytest shows arguments."""
    if not is_private:
        return function()
    redacted_error: BaseException
    try:
        return function()
    except KeyboardInterrupt:
        redacted_error = KeyboardInterrupt()
    except ModelevalError as error:
        redacted_error = error.with_traceback(None)
        redacted_error.__context__ = redacted_error.__cause__ = None
    except BaseException as error:  # pytest's outcomes, such as a timeout, do not derive from Exception
        redacted_error = RunError(f"{type(error).__name__} was raised; {REDACTED_MESSAGE}")
    raise redacted_error
