"""The mobile set's scorers against the oracles' verdicts, and in cases that the oracles do not cover."""

import contextlib
import json
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mobile_set import load_published_task, read_oracle, set_worker_timeout, share_math_worker

from pytest_modeleval.analysis import metrics
from pytest_modeleval.analysis.significance import PairedSamples, build_cell_pairs
from pytest_modeleval.core.chat import Reply, ToolCall
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.results import Result
from pytest_modeleval.scorers.base import ScoringContext, UnparsableReplyError
from pytest_modeleval.suites.mobile import worker
from pytest_modeleval.suites.mobile.bfcl_tools import convert_to_tool
from pytest_modeleval.suites.mobile.gpqa import GpqaRow, extract_letter
from pytest_modeleval.suites.mobile.math500 import ProblemRow, extract_last_box
from pytest_modeleval.suites.mobile.omniscience import FourGradeScorer


def make_reply(calls, text=""):
    return Reply(text, tool_calls=[ToolCall(tool_call["name"], tool_call["arguments"], "x") for tool_call in calls])


def run_conversation(task, row, turns, final_reply=None):
    """Script the calls in `turns`. Return the reply, the score, and the follow-up messages of each request."""
    replies = iter([*(*map(make_reply, turn), final_reply or Reply("Done.")) for turn in turns])
    requests = []
    reply, score = task.run_attempt(row, lambda messages: requests.append(list(messages)) or next(replies))
    return reply, score, requests


def make_call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.mark.parametrize(("mode", "count"), [("multiple", 811), ("irrelevance", 238)])
def test_bfcl_agrees_with_its_checker(published, mode, count):
    cases = read_oracle(f"bfcl_{mode}")
    with load_published_task(published, f"bfcl:{mode}") as (task, rows):
        replies = [make_reply(case["tool_calls"], case.get("reply", "")) for case in cases]
        actual = [
            task.run_attempt(rows[case["id"]], lambda _, reply=reply: reply)[1].value
            for case, reply in zip(cases, replies, strict=True)
        ]
    assert (len(actual), actual) == (count, [case["expected"] for case in cases])


def test_bfcl_multi_turn_agrees_with_its_checker(multi_turn):
    cases = read_oracle("bfcl_multi_turn")
    task, rows = multi_turn
    # A turn that the recording lacks is one in which the model made no call.
    actual = [run_conversation(task, rows[case["id"]], [*case["turns"], []])[1].value for case in cases]
    assert (len(actual), actual) == (450, [case["expected"] for case in cases])


def test_ifbench_agrees_with_its_authors_and_a_crash_affects_one_attempt(published):
    cases = read_oracle("ifbench")
    with load_published_task(published, "ifbench") as (task, rows):
        quoting_row = next(row for row in rows.values() if "format:quote_unquote" in row.instruction_id_list)
        crashed = task.score_reply(quoting_row, "...", ScoringContext())
        scores = [task.score_reply(rows[case["id"]], case["reply"], ScoringContext()) for case in cases]
    assert (crashed.value, "IndexError" in crashed.details["scorer_fault"]) == (0, True)
    assert (len(scores), [score.value for score in scores]) == (220, [case["expected"] for case in cases])
    assert [score.details["followed"] for score in scores] == [case["expected_per_instruction"] for case in cases]


def test_math_agrees_with_the_symbolic_verdicts_and_a_timeout_affects_one_attempt(published, monkeypatch):
    share_math_worker(monkeypatch)

    def score_answer(expected, reply):
        try:
            return task.score_reply(ProblemRow(problem="p", answer=expected), reply, ScoringContext())
        except UnparsableReplyError:
            return None

    cases = read_oracle("math_pairs")
    with load_published_task(published, "math500") as (task, _):
        hung = score_answer(r"\frac{1}{2}", r"\boxed{9^{9^{9^{9}}}}")
        scores = [score_answer(case["gold"], case["reply"]) for case in cases]
    assert (hung.value, "ran out of time" in hung.details["scorer_fault"]) == (0, True)
    assert (len(scores), [bool(score and score.value) for score in scores]) == (
        620,
        [case["symbolic"] for case in cases],
    )


def test_letters_are_extracted_as_recorded():
    cases = read_oracle("mcq_extraction")
    assert (len(cases), [extract_letter(case["reply"]) for case in cases]) == (68, [case["expected"] for case in cases])


def test_the_correct_option_is_uniformly_distributed_over_the_letters():
    options = {"correct_answer": "r"} | {f"incorrect_answer_{n}": "w" for n in (1, 2, 3)}
    indexes = [GpqaRow(question=f"q{n}", **options).option_order.index(0) for n in range(2000)]
    assert all(430 < indexes.count(index) < 570 for index in range(4))


@given(st.recursive(st.sampled_from(["x", r"\{", r"\}", r"\\", r"1\ "]), lambda inner: inner.map("a{{{}}}b".format)))
def test_the_last_box_is_extracted_with_nested_braces(answer):
    assert extract_last_box(rf"\boxed{{0}} or rather \boxed{{{answer}}}, as {{shown}}.") == answer
    assert extract_last_box(rf"\boxed{{0}} or rather \boxed{{{answer}") is None


def test_tools_are_converted_as_bfcl_does():
    depths = {"type": "tuple", "description": "D.", "items": {"type": "dict", "properties": {"m": {"type": "float"}}}}
    parameters = {"type": "dict", "properties": {"depths": depths, "free": {"type": "any"}}, "required": ["depths"]}
    metres = {"type": "number", "description": " This is a float type value.", "format": "float"}
    assert convert_to_tool(
        {"name": "sea.depth", "description": "Sounds.", "parameters": parameters, "response": 1}
    ) == {
        "type": "function",
        "function": {
            "name": "sea_depth",
            "description": "Sounds. Note that the provided function is in Python 3 syntax.",
            "parameters": {
                "type": "object",
                "properties": {
                    "depths": {
                        "type": "array",
                        "description": "D.",
                        "items": {"type": "object", "properties": {"m": metres}},
                    },
                    "free": {"type": "string"},
                },
                "required": ["depths"],
            },
            "response": 1,
        },
    }


@pytest.fixture(scope="module")
def multi_turn(published, tmp_path_factory):
    """The loaded multi-turn task, and its rows by id."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MODELEVAL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
            task_and_rows = stack.enter_context(load_published_task(published, "bfcl:multi_turn"))
        yield task_and_rows


@pytest.fixture
def mkdir_task(multi_turn):
    """The multi-turn task, and a function that builds a row in which each turn must create a directory."""
    task, rows = multi_turn
    template = rows["multi_turn_base_0"]

    def build_row(*names):
        turns = {"question": template.question[: len(names)], "ground_truth": [[f"mkdir('{name}')"] for name in names]}
        return template.model_copy(update={**turns, "involved_classes": ["GorillaFileSystem", "MathAPI"]})

    return task, build_row


def make_mkdir_step(name):
    return [make_call("mkdir", dir_name=name)]


def test_the_21st_step_ends_a_task_unless_its_turn_is_the_last(mkdir_task):
    task, build_row = mkdir_task
    pwd_steps = [[make_call("pwd")]] * 30
    assert (
        run_conversation(task, build_row("a", "b"), [[make_mkdir_step("a"), *pwd_steps[:19]], [make_mkdir_step("b")]])[
            1
        ].value
        == 1
    )
    _, score, requests = run_conversation(
        task, build_row("a", "b"), [[make_mkdir_step("a"), *pwd_steps], [make_mkdir_step("b")]]
    )
    assert (score.details, len(requests)) == ({"fault": "turn 1: over 20 steps"}, 21)
    assert (
        run_conversation(task, build_row("a"), [[*pwd_steps[:20], make_mkdir_step("a"), make_mkdir_step("never")]])[
            1
        ].value
        == 1
    )
    assert run_conversation(task, build_row("a"), [[*pwd_steps[:21], make_mkdir_step("a")]])[1].value == 0


def test_a_models_text_is_never_executed_and_only_public_methods_are_tools(mkdir_task, tmp_path):
    task, build_row = mkdir_task
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    calls = [
        make_call(code),
        make_call("_load_scenario", scenario={}),
        make_call("echo", content=code),
        make_call("echo", **{code: 1}),
    ]
    _, score, requests = run_conversation(task, build_row("a"), [[calls, make_mkdir_step("a")]])
    results = [message["content"] for message in requests[-1] if message["role"] == "tool"]
    assert [result.startswith("Error during execution: ") for result in results] == [True, True, False, True, False]
    assert (score.value, json.loads(results[2]), (tmp_path / "ran").exists()) == (1, {"terminal_output": code}, False)


def test_each_attempt_resets_the_state_and_a_timeout_or_memory_error_affects_only_one(mkdir_task, monkeypatch):
    task, build_row = mkdir_task
    set_worker_timeout(monkeypatch, 0.5)
    hung = run_conversation(
        task, build_row("a"), [[[make_call("power", base=9, exponent=10**10)], make_mkdir_step("a")]]
    )[1]
    assert (hung.value, "took over 0.5 s" in hung.details["scorer_fault"]) == (0, True)
    set_worker_timeout(monkeypatch, 30)
    oversized_reply = run_conversation(
        task, build_row("a"), [[[make_call("multiply", a="x" * 1000, b=4_000_000)], make_mkdir_step("a")]]
    )[0]
    assert "x" * 1000 not in oversized_reply.text.partition("[result]")[2]
    replies = [run_conversation(task, build_row("a"), [[make_mkdir_step("a")]])[0].text for _ in range(2)]
    assert replies == ['[call] mkdir {"dir_name": "a"}\n[result] None\nDone.'] * 2


def test_a_turn_may_end_with_an_empty_reply_but_not_with_a_dropped_call(mkdir_task):
    task, build_row = mkdir_task
    final_replies = [Reply(outcome="empty", output_tokens=count) for count in (1, 25)]
    final_replies.append(Reply("Do", outcome="out_of_tokens"))
    final_replies += [Reply(thinking="All done.", outcome="empty", output_tokens=count) for count in (8, 30)]
    attempts = [
        run_conversation(task, build_row("a"), [[make_mkdir_step("a")]], final_reply) for final_reply in final_replies
    ]
    assert [(reply.outcome, score.value) for reply, score, _ in attempts] == [
        ("ok", 1),
        ("empty", 0),
        ("out_of_tokens", 0),
        ("ok", 1),
        ("empty", 0),
    ]


def test_a_worker_that_cannot_start_raises_a_run_error(tmp_path):
    misconfigured_worker = worker.Worker("simulators", {"SIMULATORS": str(tmp_path)})
    with pytest.raises(RunError, match="not set up: ModuleNotFoundError"):
        misconfigured_worker("begin_attempt", {"MathAPI": "math_api"}, {})
    misconfigured_worker.close()
    with pytest.raises(RunError, match="could not start: ModuleNotFoundError"):
        worker.Worker("absent", {}).start()


@pytest.mark.parametrize(
    ("judge_reply", "grade"),
    [
        ("A", "correct"),
        ("**B**.", "incorrect"),
        ("INCORRECT", "incorrect"),
        ('"C"', "partial_answer"),
        ("D: NOT_ATTEMPTED", "not_attempted"),
        ("It names another bird.\n\nGrade: B", "incorrect"),
        ("A\nIt is the same bird.", "correct"),
        *(
            (judge_reply, None)
            for judge_reply in ("", "A bird is meant.", "Not correct", "A: INCORRECT", "A\nB", "A or B", "E")
        ),
        ("A: CORRECT\nB: INCORRECT\nC: PARTIAL_ANSWER\nSo which is it?", None),
    ],
)
def test_only_an_unambiguous_grade_is_parsed(judge_reply, grade):
    try:
        actual = (
            FourGradeScorer(prompt="{generation}")
            .grade_reply("q", "gold", "reply", lambda *_: judge_reply)
            .details["grade"]
        )
    except RunError:
        actual = None
    assert actual == grade


GRADES = st.sampled_from([metrics.CORRECT_SCORE, metrics.DECLINED_SCORE, metrics.INCORRECT_SCORE])


@given(st.lists(GRADES, min_size=1))
def test_omniscience_is_its_formula(scores):
    correct_count, incorrect_count = scores.count(1), scores.count(0)
    formula = (
        correct_count / len(scores) + 1 - (incorrect_count and incorrect_count / (len(scores) - correct_count))
    ) / 2
    accuracy, low, high = metrics.estimate_accuracy(scores, metrics.OMNISCIENCE_METRIC)
    assert (accuracy, fmean(metrics.compute_contributions(scores, metrics.OMNISCIENCE_METRIC))) == pytest.approx(
        (formula, formula)
    )
    assert low - 1e-9 <= accuracy <= high + 1e-9


def test_a_strong_and_a_cautious_model_with_one_omniscience_score_are_mostly_tied():
    rng = random.Random(0)
    row = Result("m", "omniscience", "default", "en").with_extras(metric=metrics.OMNISCIENCE_METRIC)

    def is_tie():
        old, new = (rng.choices([1.0, 0.5, 0.0], weights, k=600) for weights in ((90, 5, 5), (50, 45, 5)))
        low, high = PairedSamples(
            build_cell_pairs(row, [((str(n), ""), old[n], new[n]) for n in range(600)])
        ).compute_interval()
        return low <= 0 <= high

    assert 180 <= sum(is_tie() for _ in range(200)) < 200
