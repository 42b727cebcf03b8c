"""pytest's --lf, --ff and --sw."""

import pytest

CACHE_PLUGINS = "-p", "cacheprovider", "-p", "stepwise"


def get_statuses(run):
    return {row["language"]: row["status"] for row in run.rows}


@pytest.fixture
def drifted_project(project, server):
    """Return a project with a baseline of three cells, after a run in which the German cell failed."""
    for language in (None, "de", "fr"):
        project.write_calibration(language or "en", language=language)
    server.set_correct_samples("en", "de", "fr")
    project.record_baseline()
    server.set_correct_samples("en", "fr")
    assert get_statuses(project.run_gate(*CACHE_PLUGINS)) == {"en": "ok", "de": "drift", "fr": "ok"}
    return project


def test_last_failed_checks_and_reports_only_the_failed_cell(drifted_project, server):
    assert (run := drifted_project.run_gate(*CACHE_PLUGINS, "--lf")).status == 1
    assert get_statuses(run) == {"de": "drift"}
    assert get_statuses(drifted_project.run_gate(*CACHE_PLUGINS, "--ff")) == {"en": "ok", "de": "drift", "fr": "ok"}
    server.set_correct_samples("en", "de", "fr")
    assert "Gate passed: 1 held. 1 cell measured." in drifted_project.run_gate(*CACHE_PLUGINS, "--lf").summary


@pytest.mark.parametrize("option", ["--lf", "--sw"])
def test_last_failed_and_stepwise_prune_nothing(drifted_project, option):
    (drifted_project.path / "datasets/calibration/dataset.fr.jsonl").unlink()
    assert "prunes nothing" in drifted_project.record_baseline(*CACHE_PLUGINS, option).output
    assert len(drifted_project.read_baseline()) == 3


def test_stepwise_skips_only_cells_that_have_run(project, server):
    project.write_calibration("en")
    project.write_calibration("de", language="de")
    server.set_correct_samples("en", "de")
    project.record_baseline()
    server.set_correct_samples("en")
    project.write("bench/test_user.py", "def test_user(result): assert False")
    run = project.run_gate(*CACHE_PLUGINS, "--sw")
    assert (get_statuses(run), "If --sw deselected cells" in run.output) == ({"en": "ok"}, True)
    project.write("bench/test_user.py", "def test_user(result): pass")
    assert get_statuses(project.run_gate(*CACHE_PLUGINS, "--sw")) == {"en": "ok", "de": "drift"}
