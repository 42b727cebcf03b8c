"""Run directories and baselines that earlier releases wrote gate and report as they did in release a1e4744.

Each directory in stored/releases starts with the commit that wrote it. expected.json holds what a1e4744 made of them.
"""

import json
import shutil

import pytest
from command_line import run_cli
from released_project import (
    RECORDED_CORRECT_COUNTS,
    REGRESSED_CORRECT_COUNTS,
    RELEASES_DIRECTORY,
    extract_table_values,
    script_models,
    summarize_gate,
)

EXPECTED = json.loads((RELEASES_DIRECTORY / "expected.json").read_text())
STORED_CPU = "AMD EPYC, 2 threads"


@pytest.fixture
def project(project, server):
    shutil.copytree(RELEASES_DIRECTORY / "project", project.path, dirs_exist_ok=True)
    script_models(server, RECORDED_CORRECT_COUNTS)
    return project


@pytest.fixture
def copy_stored(project, monkeypatch):
    """Return a function that copies a stored directory into the project, on a machine like the one that wrote it."""
    monkeypatch.setattr("pytest_modeleval.engine.hardware.get_cpu_name", lambda: STORED_CPU.partition(",")[0])
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    return lambda name, destination: shutil.copytree(RELEASES_DIRECTORY / name, project.path / destination)


def test_node_ids_are_unchanged(project):
    assert project.collect_ids() == [node_id.partition("::")[2] for node_id in EXPECTED["node_ids"]]


@pytest.mark.parametrize("name", EXPECTED["gate"])
def test_stored_results_gate_as_before(project, server, copy_stored, name):
    copy_stored(name, "baseline")
    for case, correct_counts in (("unchanged", RECORDED_CORRECT_COUNTS), ("regressed", REGRESSED_CORRECT_COUNTS)):
        script_models(server, correct_counts)
        run = project.run_gate("--modeleval-fresh")
        assert {"status": run.status, "cells": summarize_gate(run.rows)} == EXPECTED["gate"][name][case]


@pytest.mark.parametrize("name", EXPECTED["report"])
def test_stored_results_report_as_before(tmp_path, name):
    status = run_cli(["report", str(RELEASES_DIRECTORY / name), "--output", str(tmp_path)])
    tables = extract_table_values((tmp_path / "summary.md").read_text())
    assert {"status": status, "tables": tables} == EXPECTED["report"][name]


def test_a_stored_run_level_failure_is_still_reported(tmp_path):
    run_cli(["report", str(RELEASES_DIRECTORY / "a1e4744-failed-run"), "--output", str(tmp_path)])
    summary = (tmp_path / "summary.md").read_text()
    assert "Gate failed" in summary
    assert "calibration.default.fr.jsonl" in summary


def test_recording_an_unchanged_model_leaves_a_stored_baseline_unchanged(project, copy_stored):
    directory = copy_stored("a1e4744-baseline", "baseline")
    contents = {path: path.read_text() for path in directory.glob("*/*")}
    project.record_baseline()
    assert {path: path.read_text() for path in directory.glob("*/*")} == contents
