"""Build one format-neutral summary of results, and render it as HTML, Markdown or terminal text."""

from pathlib import Path

from pytest_modeleval.core.files import write_file_atomically
from pytest_modeleval.report.blocks import Summary
from pytest_modeleval.report.renderers.html import render_page
from pytest_modeleval.report.renderers.markdown import render_markdown
from pytest_modeleval.storage.run_directory import REPORT_FILE, SUMMARY_FILE


def write_report_files(summary: Summary, directory: Path, *, include_page: bool) -> None:
    """Write `summary` to summary.md in `directory`, and to report.html if `include_page` is true."""
    write_file_atomically(directory / SUMMARY_FILE, render_markdown(summary))
    if include_page:
        write_file_atomically(directory / REPORT_FILE, render_page(summary))
