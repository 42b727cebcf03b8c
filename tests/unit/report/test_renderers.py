"""The HTML and terminal renderers, on blocks that are built by hand."""

from dataclasses import replace

from report_page import Page

from pytest_modeleval.report.blocks import (
    Chart,
    Collapsible,
    Command,
    Heading,
    Point,
    Record,
    Section,
    StyledValue,
    Summary,
    Table,
    Text,
)
from pytest_modeleval.report.renderers.html import render_page
from pytest_modeleval.report.renderers.terminal import render_terminal


def make_summary(*blocks, title="Title"):
    return Summary(Text("Headline"), [Section(title, blocks, in_terminal=True)], failed=False)


def render_lines(*blocks):
    """Return the terminal lines of `blocks`, without the section title and the headline."""
    return list(render_terminal(make_summary(*blocks)))[1:-2]


def test_pareto_front_omits_dominated_points():
    values = [("a", 1, 0.5), ("b", 1, 0.4), ("c", 2, 0.5), ("d", 3, 0.9), ("e", 3, 0.9)]
    chart = Chart("", [Point(0, *value) for value in values])
    assert [point.name for point in chart.pareto_front] == ["a", "d", "e"]


def test_terminal_table_aligns_wide_and_combining_characters():
    table = Table(["model", "n"], [["通义千问", "7"], ["cafe\u0301", "100"]])
    assert render_lines(table) == ["  model       n", "  通义千问    7", "  cafe\u0301      100"]


def test_terminal_shows_markup_and_emoji_codes_as_text():
    text = r"[bold]a[/bold] [/] :smile: \[x]"
    assert render_lines(Table(["model"], [[text]]), Text(text)) == ["  model", f"  {text}", text]


def test_terminal_neither_wraps_nor_truncates(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = " ".join(["word"] * 200)
    lines = render_lines(Command("Run:", text), Table(["name", "n"], [[text, "1"]]))
    assert (lines[1], lines[3]) == (f"  {text}", f"  {text}  1")


def test_terminal_table_has_one_line_per_row_and_sentences_below_it():
    table = Table(["name", "n", "notes"], [["a\tb\nc", "1", "A note."], ["d", "2", ""]], "lrw")
    assert render_lines(table) == ["  name   n", "  a b c  1", "      A note.", "  d      2"]


def test_page_escapes_the_text_of_every_block():
    text = "\"'><img src=x> &amp; {{ 7 * 7 }} \x1b\ud800"
    blocks = [
        Text(text),
        Heading(text),
        Command(text, text),
        Table([text, text], [[text, StyledValue(text, "failure", 0.5, "anchor")]] * 13, "lw"),
        Record(text, [(text, text)]),
        Chart(text, [Point(1, text, 1, 0.5), Point(2, text, 2, 0.4)]),
    ]
    summary = replace(make_summary(*blocks, Collapsible(text, blocks), title=text), headline=Text(text))
    html = render_page(summary)
    escaped_text = r"&#34;&#39;&gt;&lt;img src=x&gt; &amp;amp; {{ 7 * 7 }} \u001b\ud800"
    assert html.count("img src") == html.count(escaped_text) > 0
    assert "img" not in Page(html).tags
