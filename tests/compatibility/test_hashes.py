"""Hashes that baselines and resumed runs compare must keep the values that released versions stored.

The expected values in this file and in stored/hashes.json were computed by commit a1e4744. A changed value invalidates
users' baselines, so fix the code and not the expected value.
"""

import json
from pathlib import Path

import pytest

from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.registry import get_builtin_scorers, get_builtin_tasks
from pytest_modeleval.scorers.base import ScoringContext
from pytest_modeleval.suites.mobile.suite import create_mobile_tasks
from pytest_modeleval.tasks.base import Sample
from pytest_modeleval.tasks.dataset import find_languages, get_packaged_datasets_directory, load_samples
from pytest_modeleval.tasks.definition import DefinitionSource, define_task

STORED_DIRECTORY = Path(__file__).parent / "stored"
CASES = json.loads((STORED_DIRECTORY / "hashes.json").read_text())
PACKAGED_TASKS = [task for modes in get_builtin_tasks().values() for task in modes]
BUILT_IN_TASKS = {f"{task.name}:{task.mode}": task for task in (*PACKAGED_TASKS, *create_mobile_tasks(has_judge=False))}


def assert_hashes_match(task, case):
    row = task.read_row(ScoringContext(fields=case["fields"]))
    assert Sample.from_row(row, None).hash == case["sample_hash"]
    assert compute_hash(task.build_messages(row)) == case["prompt_hash"]
    assert task.scorer.describe() == case["scorer"]


def test_every_task_and_scorer_has_a_stored_case():
    assert CASES["built_in_tasks"].keys() == BUILT_IN_TASKS.keys()
    assert {
        case["definition"]["scorer"]["name"] for case in CASES["custom_tasks"].values()
    } == get_builtin_scorers().keys()


@pytest.mark.parametrize("name", CASES["built_in_tasks"])
def test_the_hashes_of_a_built_in_task_are_unchanged(name):
    assert_hashes_match(BUILT_IN_TASKS[name], CASES["built_in_tasks"][name])


@pytest.mark.parametrize("name", CASES["custom_tasks"])
def test_the_hashes_of_a_custom_task_are_unchanged(tmp_path, name):
    case = CASES["custom_tasks"][name]
    (tmp_path / "words.txt").write_text("北京大学 9\n\nGPU  3\n")
    source = DefinitionSource(lambda _, cause: ValueError(cause), tmp_path, get_builtin_scorers())
    (task,) = define_task("own", case["definition"], source)
    assert_hashes_match(task, case)


@pytest.mark.parametrize(
    ("name", "expected"), [("math500", "math-verify, then a judge"), ("omniscience", "a judge's four grades")]
)
def test_the_description_of_a_judged_mobile_scorer_is_unchanged(name, expected):
    (scorer,) = (task.scorer for task in create_mobile_tasks(has_judge=True) if task.name == name)
    assert scorer.describe() == expected
    assert type(scorer)(prompt="Grade it.").describe() == f"{expected} d05936cf"


def test_the_requests_to_a_judge_are_unchanged():
    requests = []

    def call_judge(messages, schema):
        requests.append([messages, schema])
        return "unsure" if len(requests) == 1 else "pass"  # the second request includes the reminder

    scorer = get_builtin_scorers()["judge"](rubric=" Pass a kind reply. ")
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Greet me."}]
    scorer.score("Hello.", ["Hi."], ScoringContext(messages=messages, call_judge=call_judge))
    for reply in scorer.control_scores:
        scorer.score_control(reply, call_judge)
    assert compute_hash(requests) == "ea83fca86edc6571"


def test_released_samples_are_unchanged():
    """Append new samples to the end of a dataset. To release them, update the count and hash in samples.json."""
    released = json.loads((STORED_DIRECTORY / "samples.json").read_text())
    datasets = {
        f"{task.name}:{task.mode} {language}": load_samples(task, path, language)
        for task in PACKAGED_TASKS
        for language, path in find_languages(get_packaged_datasets_directory() / task.name, task.language).items()
    }
    assert datasets.keys() == released.keys()
    for name, (sample_count, expected) in released.items():
        assert compute_hash([(sample.id, sample.hash) for sample in datasets[name][:sample_count]]) == expected, name


# The source text of `starts_with` is part of its scorer_hash.
CONFTEST = """
def starts_with(reply, q, label=None, length=1):
    return reply[:length] == label[:length]

def build_prompt(topic):
    return f"Tell me about {topic}."

def pytest_modeleval_scorers():
    return {"starts_with": starts_with}

def pytest_modeleval_tasks():
    return {"hook": {"system": "Be brief.", "prompt": build_prompt, "scorer": {"name": "starts_with", "length": 2}}}
"""


def test_the_hashes_that_a_resumed_run_compares_are_unchanged(project):
    project.write("conftest.py", CONFTEST)
    project.write_dataset("hook/dataset.jsonl", [{"q": "a", "topic": "tea", "label": "ok"}])
    project.write_calibration("a")
    definition = "prompt: '{q}'\nscorer: {name: number, tolerance: 1}\nmax_tokens: 9\nschema: {type: number}"
    project.write_task(f"{definition}\nprivate: true", [{"q": "a", "label": 1}])
    run = project.run()
    hashes = {}
    for row, sample in zip(run.rows, run.samples, strict=True):
        extras = json.loads(row["extras_json"])
        hashes[row["task"]] = (extras["request_hash"], extras["scorer_hash"], sample["hash"], sample["prompt_hash"])
    assert hashes == {
        "calibration": ("0303c6139cd540cd", "1ce041d795fcf8ba", "892a13ee47e0138b", "d1c8e271e7dcff57"),
        "hook": ("0303c6139cd540cd", "d39dd24adb09c7c1", "7f663e9d49f7b2ce", "275e35bcc4e25bc4"),
        "own": ("212e7071123e4e28", "f690bd61b89a57e8", "c8d1d3f734fb4358", "ac8647777f2bc5d6"),
    }
