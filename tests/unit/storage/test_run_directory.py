"""Concurrent and interrupted writes to a run directory and its extra CSV."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from project import read_csv

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.results import Result
from pytest_modeleval.storage import run_directory
from pytest_modeleval.storage.run_directory import RunDirectory, RunLevelFailure, read_run
from pytest_modeleval.system.locks import append_atomically

RESULT = Result("tiny:1b", "calibration", "default", "en", status="error", error='a "quoted" cause')


@pytest.fixture(autouse=True)
def _change_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_twice_concurrently(monkeypatch, function_name, operation):
    """Return two futures of `operation`. Without a lock, both reach `function_name` before either calls it."""
    barrier, original = threading.Barrier(2), getattr(run_directory, function_name)

    def call_after_barrier(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(0.2)
        original(*arguments)

    monkeypatch.setattr(run_directory, function_name, call_after_barrier)
    with ThreadPoolExecutor() as pool:
        return [pool.submit(operation) for _ in range(2)]


def create_run_directory(**options):
    return RunDirectory.create(Settings(candidates="unused", datasets="unused", **options), Path("results"))


def test_only_one_of_two_runs_gets_an_output_directory(monkeypatch):
    futures = run_twice_concurrently(monkeypatch, "write_file_atomically", lambda: create_run_directory(output="out"))
    assert "already contains" in str(futures[0].exception() or futures[1].exception())


def test_two_runs_write_one_header_to_a_new_csv(monkeypatch):
    directory = create_run_directory(csv="all.csv")
    run_twice_concurrently(monkeypatch, "append_atomically", lambda: directory.add_to_extra_csv(RESULT))
    assert [row["model_tag"] for row in read_csv(Path("all.csv"))] == ["tiny:1b"] * 2


def test_no_row_is_appended_to_a_truncated_row():
    directory, path = create_run_directory(csv="all.csv"), Path("all.csv")
    directory.add_to_extra_csv(RESULT)
    path.write_text(path.read_text().partition(" cause")[0])
    with pytest.raises(InputError, match=r"all\.csv:2"):
        directory.add_to_extra_csv(RESULT)


def test_the_fix_command_keeps_its_stored_name():
    directory, failure = create_run_directory(), RunLevelFailure(text="failed", fix_command="pytest")
    directory.finish(1, [failure])
    assert json.loads((directory.path / "run.json").read_text())["faults"] == [{"text": "failed", "mend": "pytest"}]
    assert read_run(directory.path).faults == [failure]


@pytest.mark.parametrize(("error", "expected_text"), [(KeyboardInterrupt, "old\nnew\n"), (OSError, "old\n")])
def test_ctrl_c_during_fsync_keeps_the_row_and_a_disk_error_removes_it(tmp_path, monkeypatch, error, expected_text):
    path = tmp_path / "results.csv"
    path.write_text("old\n")
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=error))
    with pytest.raises(error):
        append_atomically(path, ["new\n"])
    assert path.read_text() == expected_text
