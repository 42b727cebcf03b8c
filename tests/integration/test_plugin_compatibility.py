"""A gate together with pytest-randomly, pytest-timeout, pytest-xdist and pytest's strict options."""

import pytest

ARGUMENTS = (
    *("--modeleval-baseline=baseline", "-m", "modern or tier1", "-p", "randomly", "--randomly-seed=1"),
    *("--strict-markers", "--strict-config", "-W", "error"),
)


@pytest.mark.parametrize("uses_workers", [False, True])
def test_other_plugins_change_no_verdict_and_add_no_model_load(project, server, uses_workers):
    project.write("pytest.ini", "[pytest]\nmodeleval_fresh = true\ntimeout = 600")
    project.write_candidates("- {tag: 'tiny:1b', tier: modern}\n- {tag: 'small:3b', tier: 1}")
    for language in (None, "de", "fr"):
        project.write_calibration(f"{language}1", f"{language}2", language=language)
    project.write("bench/test_user.py", "def test_user(model): assert model.chat('Hello').text")
    server.script = {"": "yes"}
    project.record_baseline()
    server.script = {"de2": lambda body: "no" if body["model"] == "tiny:1b" else "yes", "": "yes"}
    server.events.clear()
    # The tests run in new processes, because an import can also raise a warning.
    run = project.run(*ARGUMENTS, "-n", "2") if uses_workers else project.run_in_subprocess(*ARGUMENTS)
    run.outcome.assert_outcomes(passed=7, failed=1, warnings=0)
    assert [(row["model_tag"], row["language"]) for row in run.rows if row["status"] != "ok"] == [("tiny:1b", "de")]
    assert [kind for kind, _ in server.events] == ["load", "unload"] * 2
    assert (run.status, "ResourceWarning" in run.output, "seed=1" in run.output) == (1, False, True)
