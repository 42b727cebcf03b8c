"""When a run pulls a model or installs a server, and what it reports when it may not."""

import os

import pytest
from server_patches import remove_retry_delays, set_ollama_environment


@pytest.fixture(autouse=True)
def _write_samples(project, monkeypatch):
    remove_retry_delays(monkeypatch)
    project.write_calibration("s1")


def get_statuses(run):
    return {row["model_tag"]: row["status"] for row in run.rows}


@pytest.mark.parametrize("args", [(), ("-m", "not tier2"), ("-m", "local"), ("-k", "tier1")])
def test_a_missing_model_is_skipped_with_the_command_that_pulls_it(project, server, args):
    project.write_candidates("- {tag: 'tiny:2b', tier: 1}")
    server.pullable = {"tiny:2b": 10}
    run = project.run(*args)
    run.outcome.assert_outcomes(skipped=1)
    assert (run.row["status"], run.row["accuracy"], server.get_request_bodies("/api/pull")) == ("skipped", "", [])
    assert "nearest installed tag is tiny:1b" in run.output
    assert "--modeleval-model=tiny:2b or -m tier1" in run.output
    assert run.status == 1
    assert "measured nothing" in run.output


def test_the_local_marker_allows_no_download_even_if_it_is_a_tier(project, server):
    project.write_candidates("- {tag: 'tiny:2b', tier: local}")
    assert (project.run("-m", "local").row["status"], server.get_request_bodies("/api/pull")) == ("skipped", [])


def test_a_run_with_a_skipped_and_a_measured_model_passes(project):
    project.write_candidates("- tag: tiny:2b\n- tag: tiny:1b")
    run = project.run()
    assert (run.status, get_statuses(run)) == (0, {"tiny:2b": "skipped", "tiny:1b": "ok"})


@pytest.mark.parametrize("args", [("-m", "tier1"), ("--modeleval-model=new:2b,tiny:1b",)])
def test_a_selected_model_is_pulled_with_its_size_unless_it_is_installed(project, server, capfd, args):
    project.write_candidates("- {tag: 'new:2b', tier: 1}\n- {tag: 'tiny:1b', tier: 1}")
    server.pullable = {"new:2b": 1_500_000}
    assert get_statuses(project.run(*args)) == {"new:2b": "ok", "tiny:1b": "ok"}
    assert server.get_request_bodies("/api/pull") == [{"model": "new:2b"}]
    assert "pulling new:2b (1.50MB)" in capfd.readouterr().err


def test_a_pull_that_would_fill_the_disk_is_rejected(project, server, monkeypatch):
    set_ollama_environment(monkeypatch, OLLAMA_MODELS=str(project.path))
    server.pullable = {"huge:1t": 10**16}
    assert "needs 10000000.0 GB" in project.run("--modeleval-model=huge:1t").row["error"]


def test_an_offline_run_pulls_nothing(project, server):
    run = project.run("--modeleval-model=new:2b", "--modeleval-offline")
    assert (run.row["status"], server.get_request_bodies("/api/pull")) == ("error", [])


def test_an_offline_run_installs_no_server(project, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    assert "ollama is not on PATH" in project.run("--modeleval-managed", "--modeleval-offline").row["error"]


def test_an_unknown_model_is_an_error_with_the_nearest_tag(project):
    run = project.run("--modeleval-model=smal:3b")
    run.outcome.assert_outcomes(errors=1)
    assert "nearest installed tag is small:3b" in run.row["error"]
    assert "file does not exist" in run.row["error"]


def test_a_tag_with_a_remote_host_runs_only_if_it_is_selected_by_name(project, server):
    server.installed["tiny:1b"] = {"remote_host": "https://cloud.example"}
    assert (project.run().row["status"], server.chats) == ("skipped", [])
    row = project.run("--modeleval-model=tiny:1b").row
    assert (row["status"], row["host"]) == ("ok", "cloud")
