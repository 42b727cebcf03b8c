"""The score of one reply against one label, for reply scorer. An expected None means an unparsable reply."""

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from project import SHARED

from pytest_modeleval.registry import get_builtin_scorers
from pytest_modeleval.scorers.base import ScoringContext, UnparsableReplyError


def compute_score(name, reply, label, context=None, **options):
    scorer = get_builtin_scorers()[name](**options)
    context = context or ScoringContext()
    try:
        return scorer.score(reply, scorer.read_label(label, context), context).value
    except UnparsableReplyError:
        return None


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        (' "Paris".\n', "paris", 1),
        ("北京。", "北京", 1),
        ("Roma", '["Rome", "Roma"]', 1),
        ("[1, 2]", '["[1, 2]"]', 1),
        ("Roma", "['Rome' 'Roma']", 1),
        ("7", 7.0, 1),
        ("True", True, 1),
        (";", ";", 1),
        ("25", "5", 0),
        (".5", "5", 0),
        ("-5", "5", 0),
        ("It is Paris", "Paris", 0),
        ("...", "Paris", None),
    ],
)
def test_exact(reply, label, expected):
    assert compute_score("exact", reply, label) == expected


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("It is PARIS, I think", "Paris", 1),
        ("It costs $29.00.", 29, 1),
        ("about 1,200 people", "1200", 1),
        ("pages 3-5", "5", 1),
        ("$29.50", 29.5, 1),
        ("**New** York", "New York", 1),
        ("10", "100", 0),
        ("not_spam", "spam", 0),
        ("二十五", "五", 0),
        ("5kg", "5", 1),
        ("首都是北京市", "北京", 1),
        ("서울입니다", "서울", 1),
        ("共5个", "5", 1),
        *((reply, "5", 0) for reply in ("25", "5.5", "0.5", ".5", "-5", "1/5", "A5", "5,000")),
        ("I do not know", "no", 0),
        ("C# it is", "C++", 0),
        ("कमला", "कमल", 0),
        ("New and York", "New York", 0),
    ],
)
def test_contains(reply, label, expected):
    assert compute_score("contains", reply, label) == expected


def test_options_of_exact_and_contains():
    assert compute_score("exact", "paris", "Paris", case_sensitive=True) == 0
    assert [compute_score("contains", "red car", ["red", "bus"], all=value) for value in (False, True)] == [1, 0]


def test_regex():
    assert [compute_score("regex", reply, r"^\d{4}$") for reply in ("2027\n", "20271")] == [1, 0]
    replies = ("Code: x. No, Code: B7", "Code: B77", "B7")
    assert [compute_score("regex", reply, "b7", pattern=r"Code: (\w+)") for reply in replies] == [1, 0, None]
    assert compute_score("regex", "it is 25", 5, pattern=r"\d+") == 0
    with pytest.raises(ValueError, match="not a regular expression"):
        compute_score("regex", "a", "(")


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("$29.00", 29, 1),
        ("29", "$29.00", 1),
        ("It is 1,234.50 in all.", "1234.5", 1),
        ("1234", "1,234", 1),
        ("1,00,000", 100000, 1),
        ("3,5", 3.5, 1),
        ("-$5", -5, 1),
        ("−5", -5, 1),
        ("8-5", 5, 1),
        (r"\boxed{\frac{1}{2}} after 3 steps", 0.5, 1),
        ("The answer is 3 + 4 = 7. That took 2 steps.", 7, 1),
        ("**Answer:** 12 apples, in 3 bags", 12, 1),
        ("12 (from 3 bags)", 12, 1),
        ("答案是４２个", 42, 1),
        ("४२", 42, 1),
        ("1e3", 1000, 1),
        (".5", 0.5, 1),
        ("#### Step 1: add\n#### Step 2: pay\nThe total is $30.", 30, 1),
        ("Answer:\n1. Find the discount\nTotal: $30", 30, 1),
        ("3 and 4\n#### 7\nDone in 2 steps", 7, 1),
        ("Answer: 7, since 7/2 = 3.5", 7, 1),
        ('{"answer": 7, "confidence": 0.9}', 7, 1),
        ("答案是7，因为有2杯茶", 7, 1),
        ("25 m^2", 25, 1),
        (r"1.5 \times 10^3", 1500, 1),
        (r"\boxed{10\,000}", "10 000", 1),
        (r"-\$5", "–5", 1),
        (r"\boxed{-\frac{1}{2}}", "-1/2", 1),
        ("2 1/2", 2.5, 1),
        ("1.2 million", "1,200,000 USD", 1),
        (r"\boxed{2\sqrt{3}}", 2, 0),
        ("25", 5, 0),
        ("-5", 5, 0),
        ("1.234", 1234, 0),
        ("First 5, but in the end 6", 5, 0),
        ("12345678901234567890123456789012", "12345678901234567890123456789013", 0),
        ("H2O", 2, None),
        ("five", 5, None),
    ],
)
def test_number(reply, label, expected):
    assert compute_score("number", reply, label) == expected


def test_number_by_language_and_with_a_tolerance():
    german = ScoringContext(language="de")
    replies = ("1.234,50 €", "1 234,5", "1234.5", "5")
    assert [compute_score("number", reply, "1234,5", german) for reply in replies] == [1, 1, 1, 0]
    assert [compute_score("number", reply, 0.3, tolerance=0.1) for reply in ("0.4", "0.41")] == [1, 0]
    assert [compute_score("number", reply, 200, relative_tolerance=0.01) for reply in ("198", "197")] == [1, 0]
    for context in (german, ScoringContext(is_semicolon_separated=True)):
        with pytest.raises(ValueError, match=r"can mean 1\.234 or 1234; set the scorer's `decimal_mark`"):
            compute_score("number", "1", "1,234", context)
    assert compute_score("number", "1.234", "1,234", ScoringContext(is_semicolon_separated=True), decimal_mark=",") == 1
    assert compute_score("number", "1,250", "1,250", decimal_mark=",") == 1


@pytest.mark.parametrize("label", ["3 to 5", "($1,200.00)", "#DIV/0!", "5-", "2 million", "1.2M", True])
def test_a_label_that_is_not_a_plain_number_is_rejected(label):
    with pytest.raises(ValueError, match="not one plain number"):
        compute_score("number", "1", label)


def test_a_cell_that_could_be_a_list_or_a_string_is_rejected():
    with pytest.raises(ValueError, match="one answer or several"):
        compute_score("exact", "1990", "[1990, 1991]")


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{:.2f}", "${:,.2f}", "It comes to {:,.2f} euros."]))
def test_any_amount_equals_itself_and_not_the_next(cents, reply_format):
    reply = reply_format.format(cents / 100)
    assert [compute_score("number", reply, str(Fraction(value, 100))) for value in (cents, cents + 1)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        *((reply, 1) for reply in ("b", "(B)", "**B.**", "B) blue", "Blue.", r"\boxed{B}", "答案是B", "B is correct")),
        *((reply, 1) for reply in ("Option B is correct.", "b) blue", "B (blue)", "The answer is blue.", "B、蓝色")),
        *((reply, 1) for reply in ("The sky is B) blue.", '{"answer": "B"}', "Antwort: B")),
        ("A) red or B) blue", None),
        ("A first guess is red, but the answer is B.", 1),
        ("Answer: A\nNo, wait. **Answer:** (B)", 1),
        ("The correct option is B because of the sky", 1),
        ("The answer is A because of the sun", 0),
        ("red", 0),
        ("The answer is a colour", None),
        ("A colour such as B", None),
        ("Answer: A or B", None),
        ("A) red\nB) blue", None),
        ("I think of DNA", None),
    ],
)
def test_multiple_choice(reply, expected):
    context = ScoringContext(fields={"choices": ["red", "blue"]})
    assert [compute_score("multiple_choice", reply, label, context) for label in ("B", "blue")] == [expected] * 2


def test_the_text_of_a_choice_is_not_parsed_as_a_letter():
    assert (
        compute_score("multiple_choice", "C++", "C++", ScoringContext(fields={"choices": "['C++', 'C#', 'Java']"})) == 1
    )
    assert compute_score("multiple_choice", "4", "B", ScoringContext(fields={"choices": "[3, 4]"})) == 1


@pytest.mark.parametrize("label", [1, "C", "green"])
def test_a_label_that_matches_no_choice_is_rejected(label):
    with pytest.raises(ValueError, match="letter of one choice"):
        compute_score("multiple_choice", "A", label, ScoringContext(fields={"choices": ["red", "blue"]}))


def test_token_f1():
    assert compute_score("token_f1", "The red, red car!", ["a bus", "red car"]) == pytest.approx(2 / 3)
    assert [compute_score("token_f1", reply, "5 km") for reply in ("25 m", "5.0 km", "?")] == [0, 1, 0]
    assert compute_score("token_f1", "北京市", "北京") == 0.8


def test_json_fields():
    label = {"Total": 29, "paid": True, "zip": "01234", "to": {"city": "Oslo", "floor": None}, "tags": ["a", "b"]}
    correct = {
        "total": "$29.00",
        "paid": "true",
        "zip": "01234",
        "to": {"City": "oslo.", "floor": ""},
        "tags": ["A", "b"],
    }
    reply = json.dumps(correct | {"extra": 1})
    assert [compute_score("json_fields", reply, raw_label) for raw_label in (label, json.dumps(label))] == [1, 1]
    wrong = {"total": 129, "paid": 1, "zip": 1234, "to": {"city": "Oslo"}, "tags": ["a"]}
    assert compute_score("json_fields", json.dumps(wrong), label) == 1 / 6
    assert [compute_score("json_fields", reply, label) for reply in ("{}", "[]", 'Here: {"total": 29}')] == [
        0,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("value", "label", "expected"),
    [(True, 1, 0), ("12/2024", "12/2024", 1), ("1/2", "2/4", 0), ("€29", "$29", 0), (0.1, "$0.10", 1), (1e-7, 1e-7, 1)],
)
def test_one_json_field(value, label, expected):
    assert compute_score("json_fields", json.dumps({"n": value}), {"n": label}) == expected


@pytest.mark.parametrize("label", ["-1\xa0200,50", "−1200.5", "-1.2005E+03", "(1,200.50)", "1200.50-", "-１２００．５"])
def test_a_json_field_may_be_formatted_as_in_a_spreadsheet(label):
    replies = (json.dumps({"n": value}) for value in (-1200.5, label, 1200.5))
    assert [compute_score("json_fields", reply, {"n": label}) for reply in replies] == [1, 1, 0]


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("- Red\n- blue.", "blue; red", 1),
        ("red, red, green", ["red", "blue"], 0.5),
        ('{"colours": ["red"]}', "red", 1),
        ("$1,200.00, 3", [1200, 3], 1),
        ('[{"Name": "A", "n": 1}]', [{"name": "a", "n": "1"}], 1),
        ("- **apple**\n- pear, and fig", "apple, pear, fig", 1),
        ("[]", "[]", 1),
        ("[]", "red", 0),
        ("25", "5", 0),
        (",", "[]", None),
        ('{"a": [], "b": []}', "[]", None),
    ],
)
def test_set_f1(reply, label, expected):
    assert compute_score("set_f1", reply, label) == expected


def test_similarity_uses_the_closest_label_and_an_optional_threshold():
    context = ScoringContext(compute_similarity=lambda _, labels: [[-0.2, 0.7][: len(labels)]])
    assert [compute_score("similarity", "x", label, context) for label in ("a", ["a", "b"], "X.")] == [0, 0.7, 1]
    assert [compute_score("similarity", "x", ["a", "b"], context, threshold=value) for value in (0.7, 0.8)] == [1, 0]


@pytest.mark.skipif(not (SHARED / "oracles").is_dir(), reason="the oracles are not in ../shared")
def test_chinese_f1_agrees_with_every_row_of_the_oracle():
    rows = [json.loads(line) for line in (SHARED / "oracles/chinese_f1.jsonl").read_text().splitlines()]
    assert len(rows) == 195
    assert [round(compute_score("chinese_f1", row["reply"], row["answers"]), 6) for row in rows] == [
        row["expected"] for row in rows
    ]


def test_options_of_chinese_f1():
    assert compute_score("chinese_f1", "北京，大学", "北京大学") == 1
    assert compute_score("chinese_f1", "北京", "北京大学") == 0
    assert compute_score("chinese_f1", "北京", "北京大学", use_jieba=False) == pytest.approx(2 / 3)
    assert compute_score("chinese_f1", "北京。", "北京", remove_punctuation=False) == pytest.approx(2 / 3)
