"""Prompt templates with `{field}` placeholders. All other braces are literal, so JSON needs no escaping."""

import re
from collections.abc import Iterator, Mapping

from pytest_modeleval.core.validation import normalize_field_name

_PLACEHOLDER = re.compile(r"""\{ *((?![\d_]+ *\})\w[^{}"':,=|\\\n]*)\}""")
_BRACE = re.compile("[{}]")
_BRACED_TEXT = re.compile(r"\{([^{}]+)\}")


class PromptTemplate:
    """The parsed template `text`. `{{` renders as one brace, and so does the `}}` that closes it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._segments = list(_parse_segments(text))
        #: The normalized names of the placeholders, without duplicates.
        self.placeholder_names = list(dict.fromkeys(name for _, name in self._segments if name))
        braced_texts = [*_BRACED_TEXT.findall(literal) for literal, _ in self._segments]
        #: The normalized texts that are in braces but are not placeholders.
        self.literal_names = set(map(normalize_field_name, braced_texts))

    def render(self, values: Mapping[str, str]) -> str:
        """Return the text with each placeholder replaced by its entry in `values`."""
        if not self.placeholder_names:  # all samples then share one string object
            return self._segments[0][0]
        return "".join(literal + (values[name] if name else "") for literal, name in self._segments)


def _parse_segments(text: str) -> Iterator[tuple[str, str | None]]:
    """Yield each literal part of `text` with the name of the placeholder after it, or None after the last part."""
    expected_closers: list[str] = []  # "}" or "}}" for each open brace
    literal_parts: list[str] = []
    position = 0
    while brace := _BRACE.search(text, position):
        start = brace.start()
        if placeholder := _PLACEHOLDER.match(text, start):
            yield "".join([*literal_parts, text[position:start]]), normalize_field_name(placeholder[1])
            literal_parts = []
            position = placeholder.end()
            continue
        literal_parts.append(text[position : brace.end()])
        brace_count = 1
        if brace[0] == "{":
            brace_count = 2 if text.startswith("{{", start) else 1
            expected_closers.append("}" * brace_count)
        elif expected_closers and text.startswith(expected_closers[-1], start):
            brace_count = len(expected_closers.pop())
        position = start + brace_count
    yield "".join([*literal_parts, text[position:]]), None
