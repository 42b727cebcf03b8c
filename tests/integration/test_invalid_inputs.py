"""An invalid task, dataset or name stops the run before any model loads. The unit tests cover each message."""

import os
import sys

import pytest

ROWS = [{"id": "a", "q": "s1", "label": "yes"}]


def assert_stopped_early(run, server, message):
    assert message in run.output
    assert run.status != 0
    assert (server.requests, run.directory) == ([], None)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("promt: '{q}'\nscorer: exact", "task.yaml:1: unknown key 'promt'; did you mean 'prompt'?"),
        ("prompt: '{q}'\nscorer: number", "dataset.jsonl:1: label: 'yes' is not one plain number"),
        ("prompt: '{q}'\nscorer: {name: judge, rubric: Kind.}", "own needs a judge"),
    ],
)
def test_an_invalid_task_stops_the_run(project, server, definition, message):
    project.write_task(definition, ROWS)
    assert_stopped_early(project.run(), server, message)


@pytest.mark.parametrize("xdist_options", [(), ("-n", "1")])
def test_an_invalid_dataset_stops_the_run_unless_it_is_deselected(project, server, xdist_options):
    project.write_calibration("a")
    project.write("datasets/calibration/dataset.zh.jsonl", '{"text": "t", "classes": ["a"], "label": "a"}\n{oops')
    assert_stopped_early(project.run(*xdist_options), server, "dataset.zh.jsonl:2: not valid JSON")
    assert project.run("-k", "[en]").status == 0


def test_a_misspelled_task_directory_is_not_ignored(project):
    project.write_calibration("a")
    project.write("datasets/entity_extration/dataset.jsonl", "{}")
    assert "did you mean 'entity_extraction'?" in project.run().output


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("model", "a/../../b"),
        ("judge", "a/../../b"),
        ("judge", "-k"),
        ("tasks", "../calibration"),
        ("embed-model", "ollama:../a"),
        ("embed-model", "--help"),
    ],
)
def test_an_option_value_that_is_unsafe_in_a_path_or_a_command_is_rejected(project, server, option, value):
    project.write_calibration("a")
    run = project.run(f"--modeleval-{option}={value}")
    assert_stopped_early(run, server, f"--modeleval-{option}: ")
    assert run.status == pytest.ExitCode.INTERRUPTED


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no FIFOs")
def test_a_pipe_is_rejected_as_a_source(project):
    os.mkfifo(project.path / "a.gguf")
    project.write_calibration("a")
    project.write_candidates("- {tag: a, backend: llama.cpp, source: a.gguf}")
    assert "is a pipe" in project.run("--modeleval-plan").output
