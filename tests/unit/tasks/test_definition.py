"""An invalid task.yaml, or a row that does not fit it, is reported with its file, line and cause."""

import json
import re

import pytest
from input_files import read_datasets

from pytest_modeleval.core.errors import InputError
from pytest_modeleval.registry import get_builtin_tasks

EXACT_TASK = 'prompt: "Q: {q}"\nscorer: exact\n'
ROWS = [{"id": "a", "q": "s1", "label": "yes"}, {"id": "b", "q": "s2", "label": "no"}]


def assert_task_rejected(directory, definition, message, rows=ROWS, name="own"):
    task_directory = directory / "datasets" / name
    task_directory.mkdir(parents=True)
    (task_directory / "task.yaml").write_text(definition)
    (task_directory / "dataset.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=re.escape(message)):
        read_datasets(directory, get_builtin_tasks())


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("promt: '{q}'\nscorer: exact", "task.yaml:1: unknown key 'promt'; did you mean 'prompt'?"),
        (EXACT_TASK + "prompt: x", "task.yaml:3: not valid YAML: 'prompt' is given twice"),
        ("prompt: '{q}'", "task.yaml:1: 'scorer' is missing"),
        ("prompt: '{q}'\nscorer: exakt", "task.yaml:2: unknown scorer 'exakt'; did you mean 'exact'?"),
        ("prompt: '{q}'\nscorer:\n  name: number\n  tolerence: 1", "task.yaml:4: unknown key 'tolerence'"),
        ("prompt: '{q}'\nscorer: {name: regex, pattern: (}", "task.yaml:2: pattern: '(' is not a regular expression"),
        ("prompt: '{q}'\nscorer: judge", "task.yaml:2: 'rubric' is missing"),
        ("prompt: {q}\nscorer: exact", "task.yaml:1: prompt: expected text; put quotes"),
        ("prompt: '{{q}}'\nscorer: exact", "task.yaml:1: prompt: has no placeholder"),
        ("prompt: '{q} {label}'\nscorer: exact", "would reveal the answer"),
        (EXACT_TASK + "modes:\n  a:\n    scorer: nope", "task.yaml:5: unknown scorer"),
        (EXACT_TASK + "modes: {../a: {}}", "task.yaml:3: modes.../a: '../a' cannot name a task or a mode"),
        (EXACT_TASK + "schema: {type: objekt}", "task.yaml:3: schema: at $.type"),
        (EXACT_TASK + "schema: {total: number}", "task.yaml:3: schema: expected a JSON Schema"),
        (EXACT_TASK + "schema: {$ref: other.json}", "a $ref must point into the schema itself"),
        (EXACT_TASK + "schema: {$ref: '#/$defs/x'}", "a $ref must point into the schema itself"),
        (EXACT_TASK + "json_mode: true", "use the scorer json_fields"),
        ("scorer: exact\nprompt: In {q} # of items?", "task.yaml:2: the # starts a comment"),
        ("scorer: exact\nprompt: '{q} {{id}}'", "the prompt would contain the literal text {id}"),
        ('prompt: "{q}"\nscorer: {name: regex, pattern: "\\byes"}', "contains a backspace"),
        (EXACT_TASK + "tolerance: 1", "task.yaml:3: 'tolerance' is an option of a scorer"),
        (EXACT_TASK + "label: none", "task.yaml:3: the scorer exact needs a label"),
        (EXACT_TASK + "label: answer", "dataset.jsonl:1: 'answer' is missing"),
        ("prompt: '{qq}'\nscorer: exact", "dataset.jsonl:1: 'qq' is missing; the row has id, q, label"),
        ("prompt: '{q}'\nscorer: number", "dataset.jsonl:1: label: 'yes' is not one plain number"),
        (EXACT_TASK + "schema: {type: string}\njson_mode: false", "task.yaml:4: json_mode is false, but `schema`"),
        (EXACT_TASK + "max_context_length: 9", "task.yaml:3: max_context_length applies only to the task chinese_qa"),
    ],
)
def test_an_invalid_definition_is_rejected(tmp_path, definition, message):
    assert_task_rejected(tmp_path, definition, message)


@pytest.mark.parametrize("label", ["", " ", None, [], float("nan")])
def test_a_sample_without_a_label_is_rejected(tmp_path, label):
    assert_task_rejected(tmp_path, EXACT_TASK, "dataset.jsonl:3: label: is empty", [*ROWS, {"q": "s3", "label": label}])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("prompt: '{label}'", "calibration:default: unknown placeholder 'label'"),
        ("scorer: contains", "the built-in task calibration does not accept 'scorer'"),
        ("modes: {other: {}}", "unknown mode 'other'"),
    ],
)
def test_the_label_scorer_and_modes_of_a_built_in_task_are_fixed(tmp_path, line, cause):
    assert_task_rejected(tmp_path, f"\n{line}", f"task.yaml:2: {cause}", name="calibration")
