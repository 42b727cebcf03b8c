"""Parse replies that should be JSON. Some servers ignore JSON mode, so every reply is validated here."""

import json
import re
from typing import Any

from pytest_modeleval.core.limits import parse_with_depth_limit
from pytest_modeleval.scorers.base import UnparsableReplyError

_CODE_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)


def is_fenced(reply: str) -> bool:
    """Return whether all of `reply` is inside one Markdown code fence."""
    return bool(_CODE_FENCE.fullmatch(reply))


def parse_json(reply: str) -> Any:
    """Parse all of `reply` as JSON, after removing an enclosing code fence. Raise `UnparsableReplyError` if invalid."""
    fence = _CODE_FENCE.fullmatch(reply)
    try:
        return parse_with_depth_limit(_parse_strict_json, fence[1] if fence else reply)
    except ValueError:
        raise UnparsableReplyError from None


def _parse_strict_json(text: str) -> Any:
    return json.loads(text, parse_constant=_reject_constant)


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not valid JSON")
