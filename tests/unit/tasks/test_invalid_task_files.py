"""A task's file that is oversized, corrupted or has an unsafe name is rejected with an `InputError`."""

import json

import pytest
from input_files import (
    DATASET,
    EXCESSIVE_DEPTHS,
    HUGE_INTEGER,
    LABELS,
    SCHEMA,
    TASK,
    VALID_CONTENT,
    assert_corruption_is_handled,
    assert_rejected,
    limit_resources,
    list_unbounded_files,
    make_alias_expansion_yaml,
    make_nested_text,
    make_sparse_file_writer,
    parametrize_files,
    read_files,
    read_task_definitions,
)

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.tasks.dataset import load_samples
from pytest_modeleval.tasks.entity_extraction import EntityExtraction

VALID_TASK = VALID_CONTENT[TASK]
SCHEMA_PREFIX = "prompt: '{q}'\nscorer: set_f1\nschema: "


def make_long_second_line():
    return "\n" + "a" * (limits.DATA_FILE.line_characters + 1)


def make_regex_task(pattern):
    return f"prompt: '{{q}}'\nscorer: {{name: regex, pattern: '{pattern}'}}"


def make_exponential_schema():
    """Return a schema with 30 definitions, each of which refers twice to the next."""
    definitions = {f"k{index}": {"allOf": [{"$ref": f"#/$defs/k{index + 1}"}] * 2} for index in range(30)}
    return json.dumps({"$ref": "#/$defs/k0", "$defs": definitions | {"k30": {}}})


def write_wide_csv(path):
    """Write a CSV that takes quadratic time if the cost of a row depends on the header's width."""
    rows = "".join(f"{index},a\n" for index in range(50_000))
    path.write_text(f"id,label{',a' * 100_000}\n{rows}1,a")


def write_long_python_literal(path):
    path.write_text('id,label\n1,"[' + "'a'," * (limits.MAX_PYTHON_LITERAL_CHARACTERS // 4) + ']"')


def list_nested_files():
    for depth in EXCESSIVE_DEPTHS:
        nested_list = make_nested_text(depth)
        yield TASK, SCHEMA_PREFIX + make_nested_text(depth, "{not: ", "}"), ":3: nests deeper"
        yield TASK, f"{SCHEMA_PREFIX}'{nested_list}'", ":3: schema: nests deeper"
        yield SCHEMA, make_nested_text(depth, '{"not": ', "}"), "nests deeper"
        yield DATASET, f'{{"id": 1, "q": {nested_list}}}', ":1: nests deeper"
        yield LABELS, f"id,label\n1,{nested_list}", ":2: label: nests deeper"


@parametrize_files(
    *list_unbounded_files(TASK, DATASET, LABELS, SCHEMA),
    *list_nested_files(),
    *(
        (name, make_sparse_file_writer(limits.DATA_FILE.bytes, make_long_second_line), ":2: this line is longer than")
        for name in (DATASET, LABELS)
    ),
    (TASK, SCHEMA_PREFIX + make_alias_expansion_yaml(), "aliases expanded"),
    (TASK, f"{SCHEMA_PREFIX}{{enum: [&a {'a' * 50_000}{', *a' * 50_000}]}}", "aliases expanded"),
    (TASK, SCHEMA_PREFIX + "&a {not: *a}", "is inside its own anchor"),
    (SCHEMA, '{"anyOf": [{"$ref": "#"}]}', "refers to itself"),
    (SCHEMA, make_exponential_schema(), "more than the limit"),
    (TASK, f"{SCHEMA_PREFIX}{{enum: [{HUGE_INTEGER[:5000]}]}}", "4300 digits"),
    (SCHEMA, f'{{"enum": [{HUGE_INTEGER}]}}', "more digits than the limit"),
    (DATASET, f'{{"id": {HUGE_INTEGER}}}', ":1: has a number with more digits than the limit of 4,300"),
    (LABELS, write_long_python_literal, ":2: label: has 1,000,002 characters, and the limit for a Python literal is"),
    (LABELS, write_wide_csv, "id '1' appears twice"),
    (TASK, make_regex_task(make_nested_text(5000, "(", ")")), f":2: pattern: '{'(' * 59} is not a regular expression"),
    (TASK, make_regex_task("((a{1000}){1000}){1000}"), ":2: pattern: '((a{1000}){1000}){1000}' repeats more than"),
    (SCHEMA, '{"type": "string", "pattern": "a{100000000}"}', "repeats more than the limit"),
)
def test_a_file_that_exceeds_a_limit_is_rejected(tmp_path, name, content, cause):
    with limit_resources():
        assert_rejected(tmp_path, name, content, cause)


def test_files_at_the_limits_are_read(tmp_path):
    inner_depth = limits.MAX_DEPTH - 1
    contents = {
        DATASET: f'{{"id": 1, "q": {make_nested_text(inner_depth)}}}',
        LABELS: f"id,label\n1,{make_nested_text(limits.MAX_DEPTH)}",
        SCHEMA: '{"type": "array", "items": ' * inner_depth + "{}" + "}" * inner_depth,
    }
    read_files(tmp_path, contents)


@parametrize_files(
    (TASK, VALID_TASK + "modes: {-k: {}}", "cannot name a task or a mode"),
    (TASK, VALID_TASK + f"modes: {{{'a' * 65}: {{}}}}", "longer than the limit"),
    (TASK, VALID_TASK + "language: ../en", "not a language code"),
    (TASK, VALID_TASK + f"language: {'a' * 65}", "not a language code"),
    (TASK, SCHEMA_PREFIX + "a" * 300, "is not a valid path"),
    (TASK, SCHEMA_PREFIX + "{$ref: '../s.json'}", "must point into the schema itself"),
    ("datasets/own/dataset....jsonl", "", "'..' is not a language code"),
)
def test_a_name_that_is_unsafe_in_a_path_or_a_command_is_rejected(tmp_path, name, content, cause):
    assert_rejected(tmp_path, name, content, cause)


def test_a_task_directory_named_like_a_flag_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot name a task"):
        read_files(tmp_path, {"datasets/-k/task.yaml": VALID_TASK})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dataset.jsonl", '{"id": 1, "text": "t", "entities": [{"name": "t", "type": "place"}]}\n'),
        ("dataset.csv", "id,text,entities\n1,t,\"[{'name': 't', 'type': 'place'}]\"\n"),
    ],
    ids=["jsonl", "csv"],
)
def test_a_corrupted_dataset_is_read_or_rejected(tmp_path, name, text):
    def read_dataset():
        assert load_samples(EntityExtraction(), tmp_path / name, "en")

    assert_corruption_is_handled(tmp_path / name, text, read_dataset)


def test_a_corrupted_definition_is_read_or_rejected(tmp_path):
    (tmp_path / DATASET).parent.mkdir(parents=True)
    (tmp_path / DATASET).touch()
    text = 'prompt: "{q}"\nscorer: {name: json_fields, fields: [a]}\nmodes:\n  a:\n    schema: {enum: [1, true]}\n'
    assert_corruption_is_handled(tmp_path / TASK, text, lambda: read_task_definitions(tmp_path))
