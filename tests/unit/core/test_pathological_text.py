"""Unicode normalization and cell parsing are correct, and take linear time on long runs of combining marks."""

import unicodedata

from hypothesis import given
from hypothesis import strategies as st
from input_files import limit_resources

from pytest_modeleval.core.formatting import normalize_unicode
from pytest_modeleval.core.validation import parse_collection


@given(st.text(st.characters(categories=["L", "M"]), max_size=99), st.sampled_from(["NFC", "NFKC"]))
def test_text_without_a_long_run_of_marks_has_the_standard_normal_form(text, form):
    assert normalize_unicode(text, form) == unicodedata.normalize(form, text)


def test_a_cell_with_a_long_run_of_marks_is_parsed_in_linear_time():
    cell = "[a" + "\u0301\u0316" * 400_000 + "]"
    with limit_resources():
        assert parse_collection(cell) == cell
