"""Builds the inputs of the engine's pure functions."""

import copy
from pathlib import Path

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.policy import RunOptions
from pytest_modeleval.tasks.calibration import Calibration
from pytest_modeleval.tasks.discovery import Dataset


def make_cell(task_attributes=(), **candidate_fields):
    """Return a calibration cell whose task has `task_attributes` and whose candidate has `candidate_fields`."""
    task = copy.copy(Calibration())
    vars(task).update(task_attributes)
    candidate = Candidate(**{"tag": "tiny:1b", "name": "tiny", **candidate_fields})
    return Cell(candidate, Dataset(task, "en", Path()))


def make_options(baseline=None, stops_on_failure=False, **settings_fields):
    """Return `RunOptions` whose settings have `settings_fields`."""
    settings = Settings(candidates=Path(), datasets=Path(), **settings_fields)
    return RunOptions(settings=settings, baseline=baseline, stops_on_failure=stops_on_failure)
