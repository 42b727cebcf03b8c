"""Converts a server's error response to an exception that names the cause and, if known, the fix."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator

from pytest_modeleval.core.errors import RunError, TransientError

_MAX_MESSAGE_CHARACTERS = 500
_TRANSIENT_STATUS_CODES = (200, 408, 409, 429)  # and every 5xx
# The request did not reach the model. A 503 is not listed: a proxy can send it after the model has read the prompt.
_REJECTED_STATUS_CODES = (429, 529)
# Under status 503 or inside a stream. Any other 503, such as a proxy's for a stopped server, must fail quickly.
_OVERLOAD_PATTERN = re.compile(
    r"(?i)overload|rate.?limit|too many requests|server (is )?busy|high demand|slow.?down|no slots? available"
    r"|\((\w+, )?(429|529)\b"
)


class ServerError(RunError):
    """The server responded with an error. Inside a stream, its `status` is 200."""

    status = 200
    #: The server's error message, not truncated.
    server_message = ""


class _TransientServerError(ServerError, TransientError):
    pass


def extract_error_message(body: object) -> str | None:
    """Return the error message in the parsed response `body`, or None. Some servers send one under status 200."""
    if not isinstance(body, dict):
        return None
    error = body.get("error")
    if not error and "error" in (body.get("object"), body.get("type")):
        error = body
    if not isinstance(error, dict):
        return str(error) if error else None
    if not error.get("message"):
        return json.dumps(error)
    # OpenRouter has the provider's error message in `metadata`.
    details = ", ".join(str(error[key]) for key in ("type", "code", "param", "metadata") if error.get(key))
    return f"{error['message']} ({details})" if details else str(error["message"])


def make_http_error(
    url: str,
    status: int,
    server_message: str,
    key_env: str | None = None,
    retry_after_seconds: float | None = None,
    read_log_tail: Callable[[], str] = str,
) -> ServerError:
    """Return the exception for a response from `url`. It is also a TransientError if a retry can succeed.

    `key_env` is the environment variable of the API key that was sent. The text from `read_log_tail` is appended to
    the message of a transient error.
    """
    summary = f"{url} reported an error" if status == 200 else f"{url} answered {status}"
    hint = _get_hint(status, server_message, key_env)
    suffix = f"; {hint}" if hint else ""
    message = f"{summary}: {server_message[:_MAX_MESSAGE_CHARACTERS]}{suffix}"
    error: ServerError
    if not hint and (status in _TRANSIENT_STATUS_CODES or status >= 500):
        error = _TransientServerError(message + read_log_tail())
        error.retry_after_seconds = retry_after_seconds
        error.was_rejected = status in _REJECTED_STATUS_CODES or retry_after_seconds is not None
        is_overloaded = status in (200, 503) and bool(_OVERLOAD_PATTERN.search(server_message))
        error.is_rate_limit = error.was_rejected or is_overloaded
    else:
        error = ServerError(message)
    error.status = status
    error.server_message = server_message
    return error.with_redacted_message(summary + suffix)


@contextlib.contextmanager
def translate_protocol_errors() -> Iterator[None]:
    """Raise RunError for an exception from parsing a reply, any field of which can have an unexpected type."""
    try:
        yield
    except (AttributeError, TypeError, LookupError, ArithmeticError, ValueError) as error:
        message = f"the server's reply does not follow the protocol ({type(error).__name__}); check the backend"
        raise RunError(message).with_redacted_message() from None


def _get_hint(status: int, server_message: str, key_env: str | None) -> str | None:
    """Return the fix for an error that no retry can resolve, or None."""
    if status in (401, 403) and key_env:
        return f"the key in {key_env} was rejected"
    if status == 401:
        return "no key was sent; name the variable that holds one in api_key_env"
    if status in (200, 429) and re.search(r"insufficient_quota|billing_not_active", server_message):
        return "the account has no quota left; check its billing"
    if status == 429 and server_message.startswith("Request too large"):
        return "one request exceeds the account's token rate limit; lower max_tokens or raise that limit"
    if status == 404 and re.search(r"(?i)(?<![/\w])model(?![a-z])", server_message):
        return "the server has no model of this name; check the tag"
    if status in (404, 405) or server_message.startswith("Unexpected endpoint"):  # LM Studio, under status 200
        return "nothing is served at this path; check the endpoint and the backend"
    if 300 <= status < 400:
        return "a redirect is not followed; set the endpoint to its target"
    return None
