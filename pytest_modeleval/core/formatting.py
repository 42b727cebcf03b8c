"""Escape and format text for messages and reports."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import regex

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COMBINING_MARK = r"[\P{ccc=0}\u0f73\u0f75\u0f81\uff9e\uff9f]"  # or a character that decomposes into one
_COMBINING_MARK_RUN = regex.compile(rf"{_COMBINING_MARK}{{100}}(?={_COMBINING_MARK})")


def convert_to_text(value: object) -> str:
    """Return a field's `value` as prompt text, the same for CSV and JSON input. A list of strings has one per line."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(map(convert_to_text, value))
    if isinstance(value, float) and value.is_integer():  # a data frame with missing values writes 7 as 7.0
        value = int(value)
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return normalize_unicode(text.strip())


def normalize_unicode(text: str, form: Literal["NFC", "NFKC"] = "NFC") -> str:
    """Return `text` in the normalization `form`.

    Python sorts combining marks in quadratic time, so a long run of them is split as in Unicode's stream-safe format.
    """
    if unicodedata.is_normalized(form, text):
        return text
    return unicodedata.normalize(form, _COMBINING_MARK_RUN.sub("\\g<0>\u034f", text))


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in its regular plural unless `count` is 1."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(names: Sequence[str], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, followed by the number of omitted names."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def escape_control_characters(text: str) -> str:
    """Escape the control characters and lone surrogates in `text`, in JSON's notation so that JSON stays valid."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_single_line(text: str) -> str:
    """Return `text` with control characters escaped and line breaks replaced by spaces."""
    return escape_control_characters(text).replace("\n", " ")


def format_in_points(change: float, low: float, high: float) -> str:
    """Format a `change` in accuracy and its interval from `low` to `high` in percentage points."""
    return f"{change * 100:+.1f} ({low * 100:+.1f} to {high * 100:+.1f})"
