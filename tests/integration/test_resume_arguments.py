"""--modeleval-resume without other arguments: what it restores, and what an unverified run.json cannot do."""

import json

import pytest
from fake_server import ScriptedResponse
from project import DISABLED_PLUGIN_ARGUMENTS, Run

CLOUD_CANDIDATES = "- tag: tiny:1b\n- {tag: 'small:3b', cloud: true}"


@pytest.fixture(autouse=True)
def _write_two_cells(project):
    project.write_calibration("e1", "e2")
    project.write_calibration("d1", "d2", language="de")


@pytest.fixture
def start_run(project, server):
    """Return a function that runs pytest with the given arguments, while the German cell fails."""

    def start_run(*arguments):
        server.script = {"d1": ScriptedResponse(status=400, error="failed"), '"reply"': "pass", "": "yes"}
        run = run_pytest(project, *arguments)
        assert run.status == 1, run.output
        del server.script["d1"]
        server.requests.clear()
        return run

    return start_run


@pytest.fixture
def switch_user(monkeypatch, tmp_path):
    """Return a function that selects an empty cache directory, which has no record of earlier runs."""
    return lambda: monkeypatch.setenv("MODELEVAL_CACHE_DIR", str(tmp_path / "other_cache"))


def run_pytest(project, *arguments):
    return Run(project, project.pytester.runpytest_inprocess(*arguments, *DISABLED_PLUGIN_ARGUMENTS))


def resume_run(project, run, *arguments):
    return run_pytest(project, f"--modeleval-resume={run.directory}", *arguments)


def edit_metadata(run, edit):
    path = run.directory / "run.json"
    metadata = json.loads(path.read_text())
    edit(metadata)
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize("is_verified", [True, False])
def test_paths_filters_and_options_are_restored(project, server, start_run, switch_user, monkeypatch, is_verified):
    project.write("other/models.yaml", "candidates: [{tag: 'tiny:1b'}, {tag: 'small:3b', tier: 2}]")
    project.write("bench/conftest.py", "def pytest_sessionstart(session): print('conftest was loaded early')")
    project.write("bench/test_ignored.py", "def test_ignored(): assert False")
    project.write("test_unselected.py", "def test_unselected(): assert False")
    project.write_calibration("f1", language="fr")
    first = start_run(
        *("bench", "-m", "tier2", "-k", "not [fr]", "--deselect=bench/test_ignored.py::test_ignored"),
        *("--modeleval-candidates=other/models.yaml", "--modeleval-samples=1", "--modeleval-repeats=2"),
        *("--modeleval-fresh", "--modeleval-device-tps=5,small:3b=7"),
    )
    if not is_verified:
        switch_user()
    monkeypatch.chdir(project.path / "other")
    run = resume_run(project, first)
    run.outcome.assert_outcomes(passed=2)
    assert run.get_sample_values("id") == ["e1", "e1", "d1", "d1"]
    assert {body["model"] for body in server.chats} == {"small:3b"}
    assert "conftest was loaded early" in run.output
    run.outcome.stdout.fnmatch_lines(["*stored arguments ../bench -m=tier2 *--modeleval-device-tps=5.0,small:3b=7.0*"])
    assert ("is not trusted" not in run.output) == is_verified


def test_stored_arguments_override_addopts_and_ini_keys_that_affect_results(project, start_run):
    project.write("pytest.ini", "[pytest]\ntestpaths = bench\naddopts = -k nothing --modeleval-samples=2")
    first = start_run("-k", "calibration", "--modeleval-samples=1", "--modeleval-offline")
    with (project.path / "pytest.ini").open("a") as file:
        file.write("\nmodeleval_repeats = 2\nmodeleval_timeout = 300")
    run = resume_run(project, first, "-o", "modeleval_offline=false")
    assert (run.status, run.get_sample_values("id")) == (0, ["e1", "d1"])
    run.outcome.stdout.fnmatch_lines(["*stored arguments -k=calibration --modeleval-samples=1 --modeleval-repeats="])


def test_option_that_run_json_lacks_has_its_default(project, start_run):
    first = start_run("bench")
    edit_metadata(first, lambda metadata: metadata.update(options={}))
    assert "--modeleval-slots" not in (rejected := resume_run(project, first, "--modeleval-fresh")).output
    assert "--modeleval-fresh was not set, and is set" in rejected.output
    resume_run(project, first).outcome.assert_outcomes(passed=2)


@pytest.mark.parametrize(
    "opt_in",
    [
        ("bench", "-m", "cloud"),
        ("bench", "-k", "[small:3b]"),
        ("bench", "--modeleval-model=small:3b"),
        ("bench/test_models.py::test_cell[small:3b][calibration][default][de]",),
    ],
)
def test_cloud_opt_in_is_restored_only_from_a_verified_run(project, server, start_run, monkeypatch, tmp_path, opt_in):
    project.write_candidates(CLOUD_CANDIDATES)
    first = start_run(*opt_in)
    with monkeypatch.context() as patch:
        patch.setenv("MODELEVAL_CACHE_DIR", str(tmp_path / "other_cache"))
        rejected = resume_run(project, first)
    assert (rejected.status != 0, "is not trusted" in rejected.output, server.requests) == (True, True, [])
    assert resume_run(project, first).status == 0
    assert {body["model"] for body in server.chats} == {"small:3b"}


def test_worker_gets_no_opt_in_from_an_unverified_run_until_the_user_repeats_it(
    project, server, start_run, switch_user
):
    first = start_run("bench", "--modeleval-model=tiny:1b")
    server.pullable["tiny:1b"] = 1
    del server.installed["tiny:1b"]
    switch_user()
    skipped = resume_run(project, first, "-n", "1")
    skipped.outcome.assert_outcomes(passed=1, skipped=1)
    assert server.get_request_bodies("/api/pull") == []
    run_pytest(project, *skipped.find_command("--modeleval-resume"), "-n", "0").outcome.assert_outcomes(passed=2)
    assert len(server.get_request_bodies("/api/pull")) == 1


def test_judge_from_an_ini_key_does_not_become_an_opt_in(project, server, start_run):
    project.write_task("prompt: '{q}'\nlabel: none\nscorer: {name: judge, rubric: It is kind.}", [{"q": "d1"}])
    first = start_run("bench", "-o", "modeleval_judge=small:3b")
    server.pullable["small:3b"] = 1
    del server.installed["small:3b"]
    run = resume_run(project, first)
    assert "--modeleval-judge=small:3b" in run.output
    assert server.get_request_bodies("/api/pull") == []


def test_edited_run_json_cannot_write_files_run_code_or_change_the_server(project, server, start_run, subtests):
    first = start_run("bench")
    original_text = (first.directory / "run.json").read_text()
    (first.directory / "conftest.py").write_text("open('executed', 'w').close()")
    (first.directory / "candidates.yaml").write_text("candidates: [{tag: other}]")
    project.write("pytest.ini", "[pytest]\ntestpaths = tests\n")
    project.write("tests/test_unit.py", "def test_unit(): pass")
    edits = {
        "--modeleval-csv was": {"csv": str(project.path / "written")},
        "--modeleval-update-baseline was": {"baseline": str(project.path / "written"), "update_baseline": True},
        "--modeleval-endpoint was": {"endpoints": ["http://remote.invalid:1"]},
        "--modeleval-embed-model was": {"embed_model": "other/model"},
        "--modeleval-baseline was": {"baseline": str(first.directory / "results.csv")},
        f"the selection was results/{first.directory.name}": {"paths": [f"results/{first.directory.name}"]},
        "the selection was .": {"paths": ["."]},
        "the selection was bench -p other": {"filters": ["-p", "other"]},
    }
    for message, values in edits.items():
        metadata = json.loads(original_text)
        is_selection = message.startswith("the selection")
        (metadata["inputs"]["selection"] if is_selection else metadata["options"]).update(values)
        metadata["options"]["candidates"] = str(first.directory / "candidates.yaml")
        (first.directory / "run.json").write_text(json.dumps(metadata))
        with subtests.test(message):
            rejected = resume_run(project, first)
            assert (rejected.status, message in rejected.output, "not trusted" in rejected.output) == (4, True, True)
            assert "--modeleval-candidates" not in rejected.output
    assert server.requests == []
    assert not any((project.path / name).exists() for name in ("written", "executed"))
