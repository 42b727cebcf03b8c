"""A candidates.yaml that is oversized, corrupted or has an unsafe name is rejected with an `InputError`."""

from input_files import (
    CANDIDATES,
    EXCESSIVE_DEPTHS,
    HUGE_INTEGER,
    VALID_CONTENT,
    assert_corruption_is_handled,
    assert_rejected,
    limit_resources,
    list_unbounded_files,
    make_alias_expansion_yaml,
    make_nested_text,
    parametrize_files,
    read_candidates,
    read_files,
)

from pytest_modeleval.core import limits

VALID = VALID_CONTENT[CANDIDATES]


@parametrize_files(
    *list_unbounded_files(CANDIDATES),
    *((CANDIDATES, f"{VALID}  notes: {make_nested_text(depth)}", ":3: nests deeper") for depth in EXCESSIVE_DEPTHS),
    (CANDIDATES, "- &k0 a\n" + "".join(f"- &k{n + 1} [*k{n}]\n" for n in range(400)), ":65: nests deeper"),
    (CANDIDATES, make_alias_expansion_yaml(), "aliases expanded"),
    (CANDIDATES, make_alias_expansion_yaml("{{<<: [{}]}}", "{a: b}"), "aliases expanded"),
    (CANDIDATES, "candidates: &a [*a]", "is inside its own anchor"),
    (CANDIDATES, f"{VALID}  num_ctx: {HUGE_INTEGER[:400]}", ":3: num_ctx: is larger than the limit"),
)
def test_a_file_that_exceeds_a_limit_is_rejected(tmp_path, name, content, cause):
    with limit_resources():
        assert_rejected(tmp_path, name, content, cause)


def test_a_file_at_the_limits_is_read(tmp_path):
    tag = "a" * limits.MAX_MODEL_NAME_CHARACTERS
    anchor = f"- &a {{tag: {tag}, options: {{seed: {limits.MAX_INTEGER}}}}}\n"
    aliases = "".join(f"- {{<<: *a, name: m{index}}}\n" for index in range(200))
    read_files(tmp_path, {CANDIDATES: f"candidates:\n{anchor}{aliases}"})


UNSAFE_ENTRIES = {
    "tag: a/../../b": ":2: tag: 'a/../../b' could point outside its directory",
    "tag: ..": "must start with a letter",
    "tag: a, name: a/../../b": "could point outside",
    "tag: ../b, name: b": ":2: '../b' could point outside",
    "tag: 'a:..', name: b": "could point outside",
    r"tag: a\..\b, name: b": "could point outside",
    "tag: /etc/b, name: b": "could point outside",
    "tag: --help, name: b, backend: llama.cpp": "expected the model's name",
    f"tag: {'a' * 201}": "has 201 characters, and the limit is 200",
    f"tag: {'a' * 200}, think: [false, true]": f":2: name: '{'a' * 20}...' has 206 characters, and the limit is 200",
    "tag: a, quantization: ../q8_0": "could point outside",
    "tag: a, quantization: --help": "could be parsed as a command-line flag",
    "tag: a, languages: [../en]": "not a language code",
    "tag: a, tasks: [../own]": "unknown task",
    "tag: a, source: 'hf://../b'": "expected a path, hf://",
    "tag: a, source: 'hf://a/b/../c.gguf'": "expected a path, hf://",
    "tag: a, source: ~no-such-user/a.gguf": "an unknown user",
    r'tag: a, source: "a\0"': "is not a valid path",
}


@parametrize_files(*((CANDIDATES, f"candidates:\n- {{{keys}}}", cause) for keys, cause in UNSAFE_ENTRIES.items()))
def test_a_name_that_is_unsafe_in_a_path_or_a_command_is_rejected(tmp_path, name, content, cause):
    assert_rejected(tmp_path, name, content, cause)


def test_a_path_is_valid_as_a_source_and_as_the_tag_on_an_external_server(tmp_path):
    (tmp_path / CANDIDATES).write_text(
        "candidates:\n- {tag: a, source: --help, quantization: '-'}\n- {tag: b, source: ../b.gguf}\n"
        "- {tag: ../models/c, name: c, backend: openai-compat, endpoint: '127.0.0.1:1'}"
    )
    first, second, third = read_candidates(tmp_path)
    assert first.source == str(tmp_path / "--help")
    assert second.source == str(tmp_path / "../b.gguf")
    assert third.tag == "../models/c"


def test_a_corrupted_file_is_read_or_rejected(tmp_path):
    text = (
        'defaults: &a {num_ctx: 9, think: [no]}\ncandidates:\n- tag: "a"\n  <<: *a\n  source: "b"\n  tasks: t\n'
        '  endpoint: "a:1"\n  options: {seed: 1}\n'
    )
    assert_corruption_is_handled(tmp_path / CANDIDATES, text, lambda: read_candidates(tmp_path, ["t"]))
