"""Build results and run directories without a model."""

import json
from statistics import fmean

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.results import Attempt, Result
from pytest_modeleval.storage.run_directory import RunDirectory


def make_result(model, incorrect=(), sample_count=200, task="rooms", language="en", size_mb=None, extras=(), **columns):
    """Return a measured cell whose samples score 1, except at the indexes `incorrect`. `task` may be `TASK:MODE`."""
    attempts = tuple(
        Attempt(id=f"s{index}", hash="h", repeat=0, reply="r", outcome="ok", score=float(index not in incorrect))
        for index in range(sample_count)
    )
    extras = {"data_hash": f"{task}{sample_count}", "weights_mb": size_mb, **dict(extras)}
    accuracy = fmean(attempt.score for attempt in attempts)
    columns = {"host": "here", "n_samples": sample_count, "accuracy": accuracy, **columns}
    task, _, mode = task.partition(":")
    return Result(model, task, mode or "default", language, **columns, extras_json=json.dumps(extras), samples=attempts)


def make_error_result(model, task="rooms", **columns):
    """Return a cell of `model` that failed with a server error."""
    return Result(model, task, "default", "en", status="error", error="the server crashed", **columns)


def write_run(results_directory, rows, exit_status=0):
    """Write `rows` as a finished run under `results_directory`, and return the run's directory."""
    directory = RunDirectory.create(Settings(candidates="unused", datasets="unused"), results_directory)
    for row in rows:
        directory.add_result(row)
    directory.finish(exit_status, [])
    return directory.path
