"""An oversized or corrupted results.csv is rejected with an `InputError`, but whatever a run wrote can be read."""

from hypothesis import given
from hypothesis import strategies as st
from input_files import (
    EXCESSIVE_DEPTHS,
    HUGE_INTEGER,
    RESULTS,
    VALID_CONTENT,
    assert_corruption_is_handled,
    assert_rejected,
    limit_resources,
    list_unbounded_files,
    make_nested_text,
    make_settings,
    parametrize_files,
    read_results,
)
from text_strategies import FRAGMENTED_TEXTS, JSON_VALUES

from pytest_modeleval.core import limits
from pytest_modeleval.core.results import Attempt, Result
from pytest_modeleval.storage import baseline
from pytest_modeleval.storage.reader import read_source
from pytest_modeleval.storage.results_csv import format_csv_row
from pytest_modeleval.storage.run_directory import HEADER, RunDirectory

SHORT_HEADER = VALID_CONTENT[RESULTS]


@parametrize_files(
    *list_unbounded_files(RESULTS),
    *(
        (RESULTS, f"{SHORT_HEADER}a,t,m,en,1,1,1,{make_nested_text(depth)}", ":2: extras_json: nests deeper")
        for depth in EXCESSIVE_DEPTHS
    ),
    (RESULTS, f"{SHORT_HEADER}a,t,m,en,1,1,{HUGE_INTEGER},", "is larger than the limit"),
)
def test_a_file_that_exceeds_a_limit_is_rejected(tmp_path, name, content, cause):
    with limit_resources():
        assert_rejected(tmp_path, name, content, cause)


@parametrize_files(
    (RESULTS, SHORT_HEADER + "a,t,m,../../en,1,1,1,", ":2: '../../en' could point outside"),
    (RESULTS, SHORT_HEADER + "a,/t,m,en,1,1,1,", ":2: '/t' could point outside"),
)
def test_a_name_that_is_unsafe_in_a_path_is_rejected(tmp_path, name, content, cause):
    assert_rejected(tmp_path, name, content, cause)


def test_a_corrupted_file_is_read_or_rejected(tmp_path):
    result = Result("a", "t", "m", "en", 2, 0.5, run_date="2027-01-04 10:00:00 UTC", extras_json='{"data_hash": "h"}')
    assert_corruption_is_handled(tmp_path / RESULTS, HEADER + format_csv_row(result), lambda: read_results(tmp_path))


def test_the_output_of_a_run_can_exceed_the_input_limits(tmp_path):
    reply = "a" * (limits.DATA_FILE.line_characters + 1)
    attempt = Attempt(id="1", hash="h", repeat=0, reply=reply, outcome="ok", score=1)
    longest_key = ("m" * limits.MAX_MODEL_NAME_CHARACTERS, *["a" * limits.MAX_NAME_CHARACTERS] * 3)
    result = Result(*longest_key, n_samples=1, accuracy=1, samples=(attempt,)).with_extras(data_hash="h")
    run_directory = RunDirectory.create(make_settings(tmp_path), tmp_path)
    run_directory.add_result(result)
    baseline.write_cell(tmp_path / "baseline", result.key, baseline.format_cell(result))
    for path in (run_directory.path, tmp_path / "baseline"):
        assert len(read_source(path).rows[0].samples[0].reply) == len(reply)


def test_any_written_row_can_be_read(tmp_path):
    @given(error=st.text() | FRAGMENTED_TEXTS, extra_value=JSON_VALUES)
    def write_and_read_row(error, extra_value):
        result = Result("a", "t", "m", "en", 2, 0.5, error=error, host=error)
        result = result.with_extras(data_hash="h", more=extra_value)
        (tmp_path / RESULTS).write_bytes((HEADER + format_csv_row(result)).encode())
        (stored_result,) = read_results(tmp_path).rows
        assert (stored_result.accuracy, stored_result.extras_json) == (0.5, result.extras_json)

    write_and_read_row()
