"""MATH-500 (Hendrycks and others, 2021; chosen by OpenAI): the last box, checked symbolically and then by a judge.

The prompt is Artificial Analysis's, copied from Liquid AI's pipette-scores.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, override

from pytest_modeleval.core.results import Attempt
from pytest_modeleval.scorers.base import JudgeFunction, Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.judge_output import parse_bare_verdict, request_grade
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.base import MobileTask, VerbatimText, make_crash_score, read_jsonl_records
from pytest_modeleval.suites.mobile.prompts import PublishedPrompt
from pytest_modeleval.suites.mobile.worker import WorkerCrashedError, require_package
from pytest_modeleval.tasks.base import Row, Sample
from pytest_modeleval.tasks.prompt_template import PromptTemplate

DATASET = PinnedAsset(
    "test.jsonl",
    "https://media.githubusercontent.com/media/openai/prm800k/00811d6de065642a6967b9017d4cee59550c0ef4"
    "/prm800k/math_splits/test.jsonl",
    "35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132",
    any_name=True,
)
EQUALITY_PROMPT = PublishedPrompt(
    "equality_prompt.txt",
    PinnedAsset(
        "common.py",
        "https://raw.githubusercontent.com/openai/simple-evals/ee3b0318d8d1d9d72755a4120879be65f7c07e9e/common.py",
        "84616c52821a30ae3f55f153a763153fd833cb41b547b09f547b46e6337f8f35",
    ),
    lambda source: source.partition('EQUALITY_TEMPLATE = r"""')[2].partition('"""')[0],
    ("%(expression1)s", "%(expression2)s"),
    "5682ec705dbba6ac",
)
_INTEGER_PATTERN = re.compile(r"-?[0-9]+")


def extract_last_box(reply: str) -> str | None:
    r"""Return the content of the last `\boxed{}` in `reply`, or None if it is absent, empty or not closed."""
    starts = [box.end() for box in re.finditer(r"\\boxed\s*\{", reply)]
    if not starts:
        return None
    rest, depth = reply[starts[-1] :], 1
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return re.sub(r"(?<![\\\s])\s++\Z", "", rest[: token.start()].lstrip()) or None  # keeps a final `\ `
    return None


class SymbolicScorer(Scorer):
    """Names the scoring method in results. `Math500.score_reply` computes the score."""

    name = "math-verify"


class SymbolicThenJudgeScorer(Scorer):
    """Lets a judge decide the answers that the symbolic check cannot match."""

    name = "math-verify, then a judge"
    needs_judge = True
    control_scores = {"12": 1.0, "31": 0.0}
    prompt: str = ""

    def judge_equality(self, expected: str, answer: str, judge: JudgeFunction) -> Score:
        """Return 1 if `judge` finds `answer` equal to `expected`, else 0."""
        question = EQUALITY_PROMPT.fill_placeholders(self.prompt, expected, answer)
        return request_grade(judge, question, _parse_verdict, "Reply with one word: Yes or No.")

    @override
    def score_control(self, reply: str, judge: JudgeFunction) -> float:
        return self.judge_equality("12", reply, judge).value


def _parse_verdict(judge_reply: str) -> Score | None:
    word = parse_bare_verdict(judge_reply, {"yes": "yes", "no": "no"})
    return Score(float(word == "yes")) if word else None


class ProblemRow(Row):
    """A problem and its answer in LaTeX."""

    problem: VerbatimText
    answer: VerbatimText


class Math500(MobileTask[ProblemRow]):
    """Competition mathematics problems. `has_judge` is whether the run has a judge."""

    name = "math500"
    row = ProblemRow
    label_field = "answer"
    id_field = "unique_id"
    published_sample_count = 500
    published_data_hash = "a827b78812195d8a"
    prompt = PromptTemplate(
        "Solve the following math problem step by step. Put your answer inside \\boxed{}.\n\n{problem}\n\n"
        "Remember to put your answer inside \\boxed{}."
    )

    def __init__(self, *, has_judge: bool) -> None:
        self.scorer = SymbolicThenJudgeScorer() if has_judge else SymbolicScorer()
        self._scores: dict[tuple[str, str], Score] = {}

    @override
    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        require_package("math_verify", self.name)
        return [DATASET, *(EQUALITY_PROMPT.list_assets(assets) if self.scorer.needs_judge else ())]

    @override
    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        path = assets.fetch_file(DATASET)
        samples = self.build_samples(path, read_jsonl_records(path))
        if self.scorer.needs_judge:
            self.scorer = SymbolicThenJudgeScorer(prompt=EQUALITY_PROMPT.read_prompt(assets))
        self.start_worker("symbolic")
        return samples

    @override
    def get_placeholder_values(self, row: ProblemRow) -> Mapping[str, str]:
        return {"problem": row.problem}

    @override
    def score_reply(self, row: ProblemRow, reply: str, context: ScoringContext) -> Score:
        if not (answer := extract_last_box(reply)):
            raise UnparsableReplyError
        pair = row.answer, answer
        if pair not in self._scores:  # repeats usually give the same answer
            score = self._compare_answers(*pair, context)
            self._scores[pair] = Score(score.value, {"answer": answer, **score.details})
        return self._scores[pair]

    def _compare_answers(self, expected: str, answer: str, context: ScoringContext) -> Score:
        try:
            score = Score(float(self.worker("are_equal", expected, answer)))
        except WorkerCrashedError as error:
            score = make_crash_score(error)
        # The checker returns False when it cannot decide. For two integers it always can, so no judge is needed.
        is_decided = score.value or all(map(_INTEGER_PATTERN.fullmatch, (expected, answer)))
        if is_decided or not isinstance(self.scorer, SymbolicThenJudgeScorer):
            return score
        return Score(self.scorer.judge_equality(expected, answer, context.call_judge).value, {"judged": True})

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        judged = [attempt for attempt in attempts if "judged" in attempt.details]
        counts = {"judged": len(judged), "judged_equal": sum(attempt.score == 1 for attempt in judged)}
        return super().summarize(attempts) | (counts if self.scorer.needs_judge else {})

    @override
    def list_task_deviations(self) -> Iterator[str]:
        if isinstance(self.scorer, SymbolicThenJudgeScorer):
            yield from EQUALITY_PROMPT.list_deviations(self.scorer.prompt)
        else:
            yield "no judge, so an equal answer that the symbolic check cannot match is wrong"
