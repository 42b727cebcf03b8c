"""Render a summary as Markdown that is short enough for a pull request comment."""

import re
from collections.abc import Iterable, Iterator

from pytest_modeleval.core.formatting import format_single_line
from pytest_modeleval.report.blocks import Block, Command, Heading, Summary, Table, Text, get_cell_text

_MAX_ROW_COUNT = 15
_MAX_CHARACTERS = 30_000  # GitHub's limit is 65,536
_TRUNCATION_NOTE = "The rest is in report.html."
# Words, numbers and the punctuation around them. No mention, issue number, link, emoji or markup has this form.
_PLAIN_WORD_PATTERN = re.compile(r"\(?(?:[+-]?[^\W_]+(?:(?:[-_'/]|(?<=\d)\.(?=\d))[^\W_]+)*%?|-|->|[<>]?=)\)?[.,:;?]?")
_ISSUE_REFERENCE_PATTERN = re.compile(r"\bgh-\d", re.IGNORECASE)
_PUNCTUATED_WORD_PATTERN = re.compile(r"\A(\(?)(.+?)(\)?[.,:;]?)\Z", re.DOTALL)


def render_markdown(summary: Summary) -> str:
    """Return the Markdown sections of `summary`, truncated after the last block that fits the size limit."""
    paragraphs = [f"**{_escape_text(summary.headline.text)}**"]
    for paragraph in _render_sections(summary):
        if sum(map(len, paragraphs)) + len(paragraph) > _MAX_CHARACTERS:
            paragraphs.append(_TRUNCATION_NOTE)
            break
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs) + "\n"


def _render_sections(summary: Summary) -> Iterator[str]:
    for section in summary.sections:
        if section.in_markdown:
            yield f"### {_escape_text(section.title)}"
            for block in section.blocks:
                yield from _render_block(block)


def _render_block(block: Block) -> Iterator[str]:
    match block:
        case Text(text):
            yield _escape_text(text)
        case Heading(text):
            yield f"**{_escape_text(text)}**"
        case Command(label, text):
            yield f"{_escape_text(label)}\n\n    {format_single_line(text)}"
        case Table(header, rows):
            delimiters = ["---:" if alignment == "r" else "---" for alignment in block.column_alignments]
            lines = [_join_cells(map(_escape_text, header)), _join_cells(delimiters)]
            lines += [_join_cells(_escape_text(get_cell_text(cell)) for cell in row) for row in rows[:_MAX_ROW_COUNT]]
            yield "\n".join(lines)
            if len(rows) > _MAX_ROW_COUNT:
                yield f"The table shows {_MAX_ROW_COUNT} of {len(rows)} rows. {_TRUNCATION_NOTE}"


def _join_cells(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape_text(text: str) -> str:
    """Put each word of `text` that could be markup in a code span. A backslash does not disable mentions or links."""
    words = format_single_line(text).split()
    return " ".join(word if _is_plain_word(word) else _format_code_span(word) for word in words)


def _is_plain_word(word: str) -> bool:
    return bool(_PLAIN_WORD_PATTERN.fullmatch(word)) and not _ISSUE_REFERENCE_PATTERN.search(word)


def _format_code_span(word: str) -> str:
    """Return `word` as a code span, with the characters escaped that could end the span or a table cell."""
    escaped_word = re.sub(r"[`|<]", lambda match: f"\\u{ord(match[0]):04x}", word)
    return _PUNCTUATED_WORD_PATTERN.sub(r"\1`\2`\3", escaped_word)
