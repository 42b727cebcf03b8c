"""Reads API keys from the environment, and masks them in all output."""

import os
import re
from typing import override

from pytest_modeleval.core.errors import RunError

MASK = "[key]"
# A shorter key may be a placeholder such as "ollama" or "EMPTY", which ordinary text can contain.
_MIN_REAL_KEY_LENGTH = 16
# A shorter value can occur inside an unrelated word.
_MIN_DISTINCTIVE_LENGTH = 8
_SECRET_VARIABLE_PATTERN = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class Secret(str):
    """A string with a masked repr. A traceback shows the repr of each argument, including HTTP headers."""

    __slots__ = ()

    @override
    def __repr__(self) -> str:
        return MASK


def read_api_key(variable: str) -> Secret:
    """Return the API key in the environment variable `variable`. Raise RunError if it is missing or malformed."""
    key = Secret(os.environ.get(variable, "").strip())
    if not key or not (key.isascii() and key.isprintable()):
        raise RunError(f"set the environment variable {variable} to the server's key, on one line")
    return key


def mask_key(message: str, key: str | None) -> str:
    """Replace `key` in `message` with MASK. A short key is replaced only where it is a whole word."""
    if not key:
        return message
    if len(key) >= _MIN_DISTINCTIVE_LENGTH:
        return message.replace(key, MASK)
    return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", MASK, message)


def mask_key_in_reply(text: str, key: str | None) -> str:
    """Replace `key` in the model output `text` with MASK, unless the key is short enough to be a placeholder."""
    return mask_key(text, key) if key and len(key) >= _MIN_REAL_KEY_LENGTH else text


def mask_environment_secrets(message: str) -> str:
    """Mask the values of all secret environment variables in `message`, for user code that reads its own key."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE_PATTERN.search(name) and len(value.strip()) >= _MIN_DISTINCTIVE_LENGTH:
            message = mask_key(message, value.strip())
    return message
