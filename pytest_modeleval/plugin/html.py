"""The pytest-html adapter. report.html is pytest-html's page with the run's summary inserted."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from pytest_html import plugin as pytest_html

from pytest_modeleval.report.blocks import Summary
from pytest_modeleval.report.explanation import FLIPPED_HEADING
from pytest_modeleval.report.renderers.html import TITLE, render_fragment

# pytest-html's page needs a width of 800 pixels, and starts with an environment table that the summary replaces.
_PAGE_STYLE = """<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body { min-width: 0; max-width: 1180px; margin: 0 auto; padding: 0 16px; }
#environment-header, #environment, .summary__data > h2 { display: none; }
.summary, .summary__data { display: block; }
.controls, .filters { flex-wrap: wrap; }
#results-table { display: block; overflow-x: auto; }
</style>"""


def start_html_report(
    session: pytest.Session, path: Path, get_summary: Callable[[], Summary], save_page: Callable[[str], bool]
) -> None:
    """Add a report at `path`, in addition to that of `--html`. `save_page` writes it, and returns True on success.

    pytest-html is configured before collection, when it is unknown whether there are cells, so this function
    configures it a second time.
    """
    config = session.config
    manager = config.pluginmanager
    previous_plugins = manager.get_plugins()
    with mock.patch.multiple(config.option, htmlpath=str(path), self_contained_html=True):
        pytest_html.pytest_configure(config)
    (report,) = manager.get_plugins() - previous_plugins

    def write_page(page: str) -> None:
        # pytest-html prints the page's path: wrong if the write failed, and a duplicate in a smoke run's short output.
        if not save_page(page) or get_summary().is_smoke:
            manager.unregister(report)

    # pytest-html's method is not atomic, and raises a traceback on a full disk.
    report._write_report = write_page
    manager.register(_ContentPlugin(get_summary), "modeleval-html")
    report.pytest_sessionstart(session)


class _ContentPlugin:
    """Implements the hooks of pytest-html that determine the content of the page."""

    def __init__(self, get_summary: Callable[[], Summary]) -> None:
        self._get_summary = get_summary

    def pytest_html_report_title(self, report: Any) -> None:
        report.title = TITLE
        # pytest-metadata copies CI variables into the environment table, such as a git URL with its token.
        report.set_data("environment", {})

    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        prefix.append(_PAGE_STYLE + render_fragment(self._get_summary()))

    def pytest_html_results_table_html(self, data: list[str]) -> None:
        """Remove the flipped samples from a test's log. The summary shows them, within a limit on the page size."""
        data[:] = [text.partition(FLIPPED_HEADING)[0] for text in data]
