"""Render a summary as HTML that has no script and no external link, from the Jinja2 templates in `templates/`."""

from collections.abc import Callable
from functools import cache
from typing import get_args

lazy import jinja2

from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.report.blocks import Block, Summary
from pytest_modeleval.report.renderers.svg import ChartLayout

TITLE = "Model evaluation"


def render_page(summary: Summary) -> str:
    """Return `summary` as a complete HTML document."""
    return _render_template("page.html.jinja", summary)


def render_fragment(summary: Summary) -> str:
    """Return `summary` as an HTML fragment with its style sheet. pytest-html inserts it without escaping."""
    return _render_template("summary.html.jinja", summary)


def _render_template(name: str, summary: Summary) -> str:
    html = _create_environment().get_template(name).render(title=TITLE, summary=summary)
    # Autoescape handles markup only. The notation for control characters has no meaning in HTML, so it can come last.
    return escape_control_characters(html)


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(zip=zip, ChartLayout=ChartLayout)
    environment.filters["heat_color"] = _format_heat_color
    for block_type in get_args(Block.__value__):
        environment.tests[block_type.__name__] = _make_type_test(block_type)
    return environment


def _make_type_test(block_type: type) -> Callable[[object], bool]:
    """Return the Jinja2 test for `block_type`, which a template writes as `block is Table`."""
    return lambda value: isinstance(value, block_type)


def _format_heat_color(accuracy: float) -> str:
    return f"hsl(207 75% {98 - 38 * accuracy:.0f}%)"
