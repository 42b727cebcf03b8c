"""The base class and helpers of the tasks whose answer is a JSON list of typed items."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, override

from pydantic import AfterValidator

from pytest_modeleval.core.errors import format_unknown_name
from pytest_modeleval.scorers.base import UnparsableReplyError
from pytest_modeleval.scorers.json_reply import parse_json
from pytest_modeleval.scorers.normalization import fold_text
from pytest_modeleval.tasks.base import Row, Task
from pytest_modeleval.tasks.prompt_template import PromptTemplate


class Item(NamedTuple):
    """An item of a reply. A value that is missing or is not a string is empty, and therefore matches no label."""

    text: str
    type: str


def make_type_validator(types: Sequence[str]) -> AfterValidator:
    """Return a pydantic validator that accepts only the names in `types`."""

    def validate_type(value: str) -> str:
        if value not in types:
            raise ValueError(format_unknown_name("type", value, types))
        return value

    return AfterValidator(validate_type)


def format_type_definitions(types: dict[str, str]) -> str:
    """Format `types`, a mapping from name to definition, as a list for the system prompt."""
    return "\n".join(f"- {name}: {definition}" for name, definition in types.items())


def format_items(items: Iterable[tuple[str, str]]) -> str:
    """Format the (text, type) pairs in `items` for display beside a reply."""
    return "; ".join(f"{text} ({type_name})" for text, type_name in items) or "nothing"


def build_prompt(list_key: str, types: Iterable[str]) -> PromptTemplate:
    """Return the user prompt for `list_key`. It repeats `types`, because small models otherwise invent their own."""
    return PromptTemplate(f"Text: {{text}}\n\nList the {list_key} as JSON. Each type is one of: {', '.join(types)}.")


def parse_items(reply: str, list_key: str, text_key: str) -> list[Item]:
    """Parse the list under `list_key` in the JSON `reply`. The text of each item is under `text_key`."""
    reply_object = parse_json(reply)
    items = reply_object.get(list_key) if isinstance(reply_object, dict) else None
    if not isinstance(items, list):
        raise UnparsableReplyError
    return [Item(_get_string(item, text_key), fold_text(_get_string(item, "type"))) for item in items]


def _get_string(item: object, key: str) -> str:
    value = item.get(key) if isinstance(item, dict) else None
    return value.strip() if isinstance(value, str) else ""


class ExtractionTask[RowT: Row](Task[RowT]):
    """A task whose reply is a JSON object with a list of items."""

    json_mode = True
    stops_loops = True

    @override
    def get_label(self, row: RowT) -> Any:
        return getattr(row, self.label_field)
