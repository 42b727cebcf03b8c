import pytest
from report_page import ReportCommand
from stored_results import write_run


@pytest.fixture
def store_run(tmp_path):
    """A function that writes its arguments as the results of a run, and returns the run's directory."""
    return lambda *rows, exit_status=0: write_run(tmp_path / "runs", rows, exit_status)


@pytest.fixture
def report(tmp_path, capsys):
    return ReportCommand(tmp_path / "out", capsys)
