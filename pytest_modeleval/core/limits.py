"""Limits on the size and nesting depth of input files. Files that a run wrote have no size limit."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class SizeLimit(NamedTuple):
    """The maximum size of a file, and the maximum length of one of its lines."""

    mebibytes: int
    line_characters: int

    @property
    def bytes(self) -> int:
        """The maximum file size in bytes."""
        return self.mebibytes << 20


DATA_FILE = SizeLimit(1024, 32_000_000)
SETTINGS_FILE = SizeLimit(4, 4 << 20)
#: The line limit is low because jieba stores every prefix of a word.
DICTIONARY_FILE = SizeLimit(64, 200)

MAX_DEPTH = 64
DEPTH_EXCEEDED_MESSAGE = f"nests deeper than the limit of {MAX_DEPTH} levels; flatten the structure"
#: Applies to a YAML file after alias expansion, and to the subschemas of a JSON Schema after `$ref` expansion.
MAX_VALUE_COUNT = 100_000
#: Python's parser needs several hundred bytes of memory per character of a literal.
MAX_PYTHON_LITERAL_CHARACTERS = 1_000_000
#: A repeated part of a regular expression is compiled once per repetition.
MAX_REGEX_REPETITIONS = 100_000
#: Model servers parse integers as signed 64-bit values.
MAX_INTEGER = 2**63 - 1
#: A model name becomes a directory name.
MAX_MODEL_NAME_CHARACTERS = 200
#: Applies to a task name, a mode name and a language code, which together form one file name.
MAX_NAME_CHARACTERS = 64


class LimitExceededError(ValueError):
    """A text exceeds a limit, although its syntax may be valid."""


def parse_with_depth_limit(parse: Callable[[str], Any], text: str) -> Any:
    """Return `parse(text)`, after checking that recursive code can traverse the result.

    Raise `LimitExceededError` if it nests deeper than `MAX_DEPTH` or has an integer with too many digits.
    """
    try:
        value = parse(text)
    except RecursionError:
        raise LimitExceededError(DEPTH_EXCEEDED_MESSAGE) from None
    except ValueError as error:
        if "set_int_max_str_digits" in str(error):  # Python's own hint does not help the author of a file
            cause = f"has a number with more digits than the limit of {sys.get_int_max_str_digits():,}"
            raise LimitExceededError(f"{cause}; put it in quotes") from None
        raise
    # Each level needs one of these characters, and counting them is faster than a traversal.
    if sum(map(text.count, "[{(.")) < MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return value
        level = [*(container.values() if isinstance(container, dict) else container) for container in containers]
    raise LimitExceededError(DEPTH_EXCEEDED_MESSAGE)
