"""Node ids, markers and the selection of cells."""

import json

import pytest
from project import MEMPALACE, ROOT

TIERED_CANDIDATES = """
    - {tag: "tiny:1b", tier: 1}
    - {tag: "small:3b", tier: modern}
    - {tag: "huge:cloud", tier: 1}
"""
needs_mempalace = pytest.mark.skipif(not MEMPALACE.is_dir(), reason="MemPalace's files are not in ../shared")


def list_models(node_ids):
    return list(dict.fromkeys(node_id.split("[")[1].rstrip("]") for node_id in node_ids))


def test_cells_are_ordered_by_model_and_collection_contacts_no_server(project, server):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    for language in ("pt-BR", None, "de"):
        project.write_calibration("a", language=language)
    assert project.collect_ids() == [
        f"test_cell[{model}][calibration][default][{language}]"
        for model in ("tiny:1b", "small:3b")
        for language in ("en", "de", "pt-BR")
    ]
    assert server.requests == []
    assert not (project.path / "results").exists()


def test_packaged_datasets_give_five_task_modes(project):
    assert [node_id.removeprefix("test_cell[tiny:1b]") for node_id in project.collect_ids("-k", "[en]")] == [
        "[calibration][default][en]",
        "[room_classification][closed][en]",
        "[room_classification][open][en]",
        "[entity_extraction][default][en]",
        "[memory_extraction][default][en]",
    ]


@needs_mempalace
def test_mempalace_files_give_the_known_cell_counts(project):
    options = f"--modeleval-candidates={MEMPALACE}/candidates.yaml", f"--modeleval-datasets={MEMPALACE}/datasets"
    node_ids = project.collect_ids(*options, "-m", "tier1")
    assert (len(node_ids), sum(node_id.endswith("[en]") for node_id in node_ids)) == (450, 45)


@needs_mempalace
def test_repository_candidates_have_the_tiers_of_mempalace(project):
    project.write_calibration("a")
    project.write(
        "conftest.py",
        """
        import json

        def pytest_collection_finish(session):
            markers = [(item.name, [mark.name for mark in item.iter_markers()]) for item in session.items]
            (session.config.rootpath / "markers.json").write_text(json.dumps(markers))
        """,
    )

    def collect_tiers(directory):
        project.collect_ids(f"--modeleval-candidates={directory}/candidates.yaml", "-m", "local or cloud")
        tests = json.loads((project.path / "markers.json").read_text())
        tiers = ("tier1", "tier2", "tier3", "modern", "cloud", "community")
        return {tier: [name for name, markers in tests if tier in markers] for tier in tiers}

    expected = collect_tiers(MEMPALACE)
    assert all(expected.values())
    assert collect_tiers(ROOT) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), ["tiny:1b", "small:3b"]),
        (("-m", "tier1"), ["tiny:1b"]),
        (("-m", "modern", "--strict-markers"), ["small:3b"]),
        (("-m", "local"), ["tiny:1b", "small:3b"]),
        (("-m", "not cloud or tier1"), ["tiny:1b", "small:3b"]),
        (("-m", "not (cloud and modern)"), ["tiny:1b", "small:3b"]),
        (("-m", "not cell(model='huge:cloud') or tier1"), ["tiny:1b", "small:3b"]),
        (("-k", "cloud"), []),
        (("-m", "cloud"), ["huge:cloud"]),
        (("-m", "cell(model='huge:cloud')"), ["huge:cloud"]),
        (("-k", "[huge:cloud]"), ["huge:cloud"]),
        (("--modeleval-model=huge:cloud",), ["huge:cloud"]),
        (("--modeleval-model=unlisted:7b, TINY:1b",), ["tiny:1b", "unlisted:7b"]),
    ],
)
def test_cloud_models_are_deselected_unless_they_are_named(project, arguments, expected):
    project.write_candidates(TIERED_CANDIDATES)
    project.write_calibration("a")
    assert list_models(project.collect_ids(*arguments)) == expected


def test_command_line_overrides_the_tasks_of_a_candidate(project):
    project.write_candidates("- {tag: a, tasks: calibration, languages: en}")
    assert project.collect_ids() == ["test_cell[a][calibration][default][en]"]
    node_ids = project.collect_ids("--modeleval-tasks=room_classification:open")
    assert node_ids == ["test_cell[a][room_classification][open][en]"]


def test_ini_paths_are_relative_to_the_ini_file(project, monkeypatch):
    project.write("pytest.ini", "[pytest]\nmodeleval_candidates = conf/models.yaml\nmodeleval_tasks = calibration")
    project.write("conf/models.yaml", "candidates: [{tag: from-ini}]")
    project.write("sub/bench/test_models.py", "def test_cell(cell): pass")
    monkeypatch.chdir(project.path / "sub")
    assert project.collect_ids("-k", "[en]") == ["test_cell[from-ini][calibration][default][en]"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("tasks=calibraton", "unknown task 'calibraton'; did you mean 'calibration'?"),
        ("languages=xx", "no dataset in the language 'xx'"),
        ("languages=../en", "is not a language code"),
        ("samples=0", "--modeleval-samples: Input should be greater than 0"),
        ("backend=llamacpp", "did you mean 'llama.cpp'?"),
        ("model=--help", "must start with a letter or digit"),
        ("candidates=nowhere.yaml", "there is no file"),
        ("datasets=nowhere", "no such directory"),
    ],
)
def test_invalid_option_is_a_collection_error(project, option, message):
    run = project.run(f"--modeleval-{option}")
    assert run.status == pytest.ExitCode.INTERRUPTED
    assert message in run.output
    assert "Traceback" not in run.output


def test_unnamed_judge_with_a_think_list_must_be_given_by_its_full_name(project, server):
    project.write_candidates("- tag: tiny:1b\n- {tag: 'small:3b', think: [low, high]}")
    project.write_task("prompt: '{q}'\nlabel: none\nscorer: {name: judge, rubric: It is kind.}", [{"q": "Hello"}])
    run = project.run("--modeleval-judge=small:3b")
    assert (run.status, "KeyError" in run.output, server.requests) == (pytest.ExitCode.INTERRUPTED, False, [])
    assert "full name: small:3b+think-low or small:3b+think-high" in run.output
    assert project.run("--modeleval-judge=small:3b+think-low", "--modeleval-plan").status == 0


def test_cell_fixture_alone_measures_nothing(project, server):
    project.write_calibration("a")
    project.write(
        "bench/test_models.py", "def test_it(cell): assert (cell.task, cell.mode) == ('calibration', 'default')"
    )
    run = project.run()
    run.outcome.assert_outcomes(passed=1)
    assert (server.requests, run.directory) == ([], None)
