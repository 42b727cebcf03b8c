"""A config.toml or user dictionary that is oversized or corrupted is rejected with an `InputError`."""

from input_files import (
    CONFIG,
    DICTIONARY,
    EXCESSIVE_DEPTHS,
    HUGE_INTEGER,
    VALID_CONTENT,
    assert_corruption_is_handled,
    assert_rejected,
    limit_resources,
    list_unbounded_files,
    make_nested_text,
    parametrize_files,
    read_files,
    read_qa_config,
)

from pytest_modeleval.core import limits

VALID = VALID_CONTENT[CONFIG]


def list_nested_files():
    for depth in EXCESSIVE_DEPTHS:
        yield CONFIG, f"a = {make_nested_text(depth)}", "nests deeper"
        yield CONFIG, f"\n{'a.' * depth}a = 1", ":2: nests deeper"
        yield CONFIG, "[" + '"a" . ' * depth + "a]", ":1: nests deeper"


@parametrize_files(
    *list_unbounded_files(CONFIG, DICTIONARY),
    *list_nested_files(),
    (DICTIONARY, "a\n" + "北" * 100_000, "words.txt:2: this line is longer than"),
    (CONFIG, f"a = {HUGE_INTEGER}", "more digits than the limit"),
    (CONFIG, f"{VALID}max_context_length = 0x{HUGE_INTEGER}", ":5: eval.max_context_length: is larger"),
)
def test_a_file_that_exceeds_a_limit_is_rejected(tmp_path, name, content, cause):
    with limit_resources():
        assert_rejected(tmp_path, name, content, cause)


def test_a_dictionary_at_the_line_limit_is_read(tmp_path):
    read_files(tmp_path, {DICTIONARY: "北" * limits.DICTIONARY_FILE.line_characters + "\n"})


@parametrize_files(
    (CONFIG, VALID + r'output_path = "a\u0000"', "is not a valid path"),
    (CONFIG, VALID.replace("qa.", "~no-such-user/qa."), "an unknown user"),
)
def test_an_invalid_path_is_rejected(tmp_path, name, content, cause):
    assert_rejected(tmp_path, name, content, cause)


def test_a_corrupted_file_is_read_or_rejected(tmp_path):
    text = (
        '[model]\nmodel_name = "a"\nbase_url = "a:1"\n[eval]\ndataset_path = "b"\noutput_path = "c"\n'
        "[scoring]\nuser_dict = ''\n"
    )
    assert_corruption_is_handled(tmp_path / CONFIG, text, lambda: read_qa_config(tmp_path))
