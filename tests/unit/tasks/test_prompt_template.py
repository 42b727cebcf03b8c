"""Placeholders and literal braces in prompt templates."""

import pytest
from input_files import limit_resources

from pytest_modeleval.tasks.prompt_template import PromptTemplate


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{a} and { Ticket Text } and {问题}", "{b} and T and Q"),
        ('Reply as {"x": {"y": 1}} or {}: {a}', 'Reply as {"x": {"y": 1}} or {}: {b}'),
        ('{{"x": {{"y": "{a}"}}}}', '{"x": {"y": "{b}"}}'),
        (r'\boxed{{answer}} {"x": {"y": {a}}}', r'\boxed{answer} {"x": {"y": {b}}}'),
        ("{name: string, n: 2} x{2} } {", "{name: string, n: 2} x{2} } {"),
    ],
)
def test_only_placeholders_are_replaced(text, expected):
    assert PromptTemplate(text).render({"a": "{b}", "ticket_text": "T", "问题": "Q"}) == expected


def test_a_long_template_is_parsed_in_linear_time():
    with limit_resources():
        assert PromptTemplate("字" * 4_000_000 + "{a}").placeholder_names == ["a"]
