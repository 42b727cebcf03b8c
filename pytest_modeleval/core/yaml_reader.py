"""Read a YAML file with size limits, without implicit type conversion, and with line numbers for errors."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, override

import yaml

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.files import read_text
from pytest_modeleval.core.validation import KeyPath

_TAG_PREFIX = "tag:yaml.org,2002:"
# A # that may be meant as text. After a complete sentence, or after several spaces, it is clearly a comment.
_AMBIGUOUS_COMMENT = re.compile(r"(?<![.?!]) #| #\S")
# Sexagesimal and octal numbers, which YAML has and JSON does not.
_YAML_ONLY_NUMBER = re.compile(r":|^[-+]?0\d+$")


class _YamlValidationError(yaml.MarkedYAMLError):
    """The document breaks a rule of this module, although PyYAML may accept it. `problem` is the complete cause."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(None, None, problem, mark)


class _JsonConstructor(yaml.constructor.SafeConstructor):
    """Constructs only JSON's types: `no`, dates, 10:30 and 0123 are strings."""


def _construct_json_number(constructor: Any, node: Any) -> Any:
    if _YAML_ONLY_NUMBER.search(node.value):
        return node.value
    return yaml.SafeLoader.yaml_constructors[node.tag](constructor, node)


def _construct_json_boolean(_: Any, node: Any) -> Any:
    return {"true": True, "false": False}.get(node.value.lower(), node.value)


def _construct_string(_: Any, node: Any) -> Any:
    return node.value


_JsonConstructor.add_constructor(f"{_TAG_PREFIX}int", _construct_json_number)
_JsonConstructor.add_constructor(f"{_TAG_PREFIX}float", _construct_json_number)
_JsonConstructor.add_constructor(f"{_TAG_PREFIX}bool", _construct_json_boolean)
_JsonConstructor.add_constructor(f"{_TAG_PREFIX}timestamp", _construct_string)


class _BoundedLoader(yaml.SafeLoader):
    """Stops at the first value that exceeds a limit. An alias counts as its expansion."""

    _depth = _value_count = _character_count = 0

    @override
    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent) and (target := self.anchors.get(str(event.anchor))):
            if target.end_mark is None:
                cause = f"the alias *{event.anchor} is inside its own anchor; remove the recursion"
                raise _YamlValidationError(cause, event.start_mark)
            self._count_value(target.value, self._depth, event.start_mark)
        else:
            self._count_value(getattr(event, "value", []), self._depth, event.start_mark)
        self._depth += 1
        node: yaml.Node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_value(self, value: str | list[Any], depth: int, mark: Any) -> None:
        """Add `value` and its children to the totals, and raise an error at `mark` if a limit is exceeded."""
        self._value_count += 1
        if self._value_count > limits.MAX_VALUE_COUNT or self._character_count > limits.SETTINGS_FILE.bytes:
            limit = f"{limits.MAX_VALUE_COUNT:,} values or {limits.SETTINGS_FILE.mebibytes} MiB"
            cause = f"exceeds the limit of {limit} with its aliases expanded; remove values or aliases"
            raise _YamlValidationError(cause, mark)
        if isinstance(value, str):
            self._character_count += len(value)
            return
        if depth == limits.MAX_DEPTH:
            raise _YamlValidationError(limits.DEPTH_EXCEEDED_MESSAGE, mark)
        for item in value:
            for node in item if isinstance(item, tuple) else (item,):
                self._count_value(node.value, depth + 1, mark)


class _Loader(_BoundedLoader):
    """Converts keys to lower case, rejects duplicate keys, and omits keys that have no value."""

    def __init__(self, text: str, verbatim_key: str | None, prose_keys: Sequence[str]) -> None:
        super().__init__(text)
        self._verbatim_key = verbatim_key
        self._prose_keys = prose_keys
        self._is_verbatim = False

    @override
    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        key = index.value.lower() if isinstance(index, yaml.ScalarNode) and not self._is_verbatim else ""
        if key == self._verbatim_key:
            return self._compose_verbatim_node(parent, index)
        node = super().compose_node(parent, index)
        is_unquoted = isinstance(node, yaml.ScalarNode) and node.value and not node.style
        end = node.end_mark
        if key in self._prose_keys and is_unquoted and _AMBIGUOUS_COMMENT.match(str(end.buffer), end.index):
            cause = f"the # starts a comment, which truncates the {key}; put the {key} in quotes"
            raise _YamlValidationError(cause, end)
        return node

    def _compose_verbatim_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._is_verbatim = True
        node = super().compose_node(parent, index)
        self._is_verbatim = False
        if not isinstance(node, yaml.MappingNode):
            return node
        value = _JsonConstructor().construct_document(node)
        return yaml.ScalarNode(f"{_TAG_PREFIX}str", json.dumps(value, default=str))

    @override
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if not self._is_verbatim:
                key.value = key.value.lower()
            if key.value in seen_keys:
                raise _YamlValidationError(f"not valid YAML: {key.value!r} is given twice; remove one", key.start_mark)
            seen_keys.add(key.value)
        return node

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


# Scalars stay strings, and pydantic converts them. YAML would read the language `no` as false and the tag 3:30 as 210.
for _type_name in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(_TAG_PREFIX + _type_name, _construct_string)


class YamlFile:
    """The YAML file at `path`, parsed into `data`. Raises `InputError` if it is invalid.

    A mapping under `verbatim_key` keeps its letter case and its types, and is returned as a JSON string.
    An unquoted value of a key in `prose_keys` must not be followed by a comment that could silently truncate it.
    """

    def __init__(self, path: Path, verbatim_key: str | None = None, prose_keys: Sequence[str] = ()) -> None:
        self.path = path
        self._text = read_text(path, limits.SETTINGS_FILE)
        try:
            loader = _Loader(self._text, verbatim_key, prose_keys)
            self._root = loader.get_single_node()
            self.data: Any = loader.construct_document(self._root) if self._root else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            cause = str(error.problem)
            if not isinstance(error, _YamlValidationError):
                cause = f"not valid YAML: {cause}; check the indentation, and quote text that contains : # or {{"
            raise self._make_line_error(line, cause) from None
        except yaml.reader.ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            raise InputError(path, line, f"not valid YAML: {error.reason}; save the file as UTF-8 text") from None
        except Exception as error:  # PyYAML propagates Python's own errors for a bad escape, number or !!tag
            raise InputError(path, None, f"not valid YAML: {str(error).partition(';')[0]}") from None

    def get_keys(self, *key_path: str) -> list[str]:
        """Return the keys of the mapping at `key_path`, including those that have no value."""
        *_, (_, node) = self._walk_path(key_path)
        return [key.value for key, _ in node.value]

    def make_error(self, key_path: KeyPath, cause: str) -> InputError:
        """Return an error with `cause`, at the line of the last element of `key_path` that exists in the file."""
        lines = [start.start_mark.line + 1 for start, _ in self._walk_path(key_path)]
        return self._make_line_error(lines[-1] if lines else 1, cause)

    def _make_line_error(self, line: int | None, cause: str) -> InputError:
        if line and "\xa0" in "".join(self._text.split("\n")[line - 1 : line]):
            cause += "; the line contains a no-break space (U+00A0), so replace it with a normal space"
        return InputError(self.path, line, cause)

    def _walk_path(self, key_path: KeyPath) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        """Yield the start node and the value node of each element of `key_path`, up to the first missing one."""
        node = self._root
        for key_or_index in key_path:
            children: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
            if isinstance(node, yaml.MappingNode):
                children = {key.value: (key, value) for key, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                children = {index: (item, item) for index, item in enumerate(node.value)}
            if key_or_index not in children:
                return
            yield children[key_or_index]
            _, node = children[key_or_index]
