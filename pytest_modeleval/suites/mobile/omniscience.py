"""The public questions of AA-Omniscience (Artificial Analysis, 2025): factual knowledge and hallucination."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, override

import yaml

from pytest_modeleval.analysis.metrics import (
    CORRECT_SCORE,
    DECLINED_SCORE,
    INCORRECT_SCORE,
    OMNISCIENCE_METRIC,
    compute_omniscience_rates,
)
from pytest_modeleval.core.errors import InputError, format_unknown_name
from pytest_modeleval.core.results import Attempt
from pytest_modeleval.scorers.base import JudgeFunction, Score, Scorer, ScoringContext
from pytest_modeleval.scorers.judge_output import parse_bare_verdict, request_grade
from pytest_modeleval.suites.mobile.assets import AssetStore, HubAsset, PinnedAsset
from pytest_modeleval.suites.mobile.base import MobileTask
from pytest_modeleval.suites.mobile.prompts import PublishedPrompt
from pytest_modeleval.tasks.base import Row, Sample, Text
from pytest_modeleval.tasks.prompt_template import PromptTemplate

DATASET = HubAsset(
    "AA-Omniscience_dataset_public.csv",
    "https://huggingface.co/datasets/ArtificialAnalysis/AA-Omniscience-Public/resolve"
    "/e4883edbb9f5ccf2b2a8fdc6fb65e01a58e99849/AA-Omniscience_dataset_public.csv",
    "1e04603dafa3bd0d16d8151f07a5eb74c43d90c3a85d2fca120da2359174d02f",
    any_name=True,
)
_NEMO_GYM_URL = "https://raw.githubusercontent.com/NVIDIA-NeMo/Gym/07d6b0d07b22fcf530b4c211dae2ee23100428e4"
ANSWER_PROMPT = PublishedPrompt(
    "answer_prompt.txt",
    PinnedAsset(
        "generation.yaml",
        f"{_NEMO_GYM_URL}/benchmarks/omniscience/prompts/generation.yaml",
        "5cb64296d242beed537391d54a142bbba73b77bf6e20341aed40f2d74b358a05",
    ),
    lambda source: yaml.safe_load(source)["system"],
    (),
    "fd752efee94e79c5",
)
JUDGE_PROMPT = PublishedPrompt(
    "judge_prompt.txt",
    PinnedAsset(
        "judge.yaml",
        f"{_NEMO_GYM_URL}/resources_servers/omniscience/prompts/judge.yaml",
        "311c06a8f6a29cc49b0be44c6f6fad98b867f93126ea6bdd99f865968e02a3e8",
    ),
    lambda source: yaml.safe_load(source)["user"],
    ("{question}", "{expected_answer}", "{generation}"),
    "5426ebda46c9c33c",
)
_GRADE_SCORES = {
    "correct": CORRECT_SCORE,
    "incorrect": INCORRECT_SCORE,
    "partial_answer": DECLINED_SCORE,
    "not_attempted": DECLINED_SCORE,
}
_GRADES_BY_VERDICT = {
    verdict: grade
    for letter, grade in zip("abcd", _GRADE_SCORES, strict=True)
    for verdict in (letter, grade.replace("_", " "), f"{letter} {grade.replace('_', ' ')}")
}


class FourGradeScorer(Scorer):
    """A judge grades each reply as correct, incorrect, a partial answer or not attempted."""

    name = "a judge's four grades"
    needs_judge = True
    control_scores = {"Paris": CORRECT_SCORE, "Madrid": INCORRECT_SCORE, "I don't know.": DECLINED_SCORE}
    prompt: str = ""

    def grade_reply(self, question: str, expected: str, reply: str, judge: JudgeFunction) -> Score:
        """Let `judge` grade `reply` to `question` against the `expected` answer."""
        prompt = JUDGE_PROMPT.fill_placeholders(self.prompt, question, expected, reply)
        return request_grade(judge, prompt, _parse_verdict, "Reply with one letter: A, B, C or D.")

    @override
    def score_control(self, reply: str, judge: JudgeFunction) -> float:
        return self.grade_reply("What is the capital of France?", "Paris", reply, judge).value


def _parse_verdict(judge_reply: str) -> Score | None:
    grade = parse_bare_verdict(judge_reply, _GRADES_BY_VERDICT)
    return Score(_GRADE_SCORES[grade], {"grade": grade}) if grade else None


class FactRow(Row):
    """A factual question and its answer."""

    domain: Text
    topic: Text
    question: Text
    answer: Text


class Omniscience(MobileTask[FactRow]):
    """Factual questions, each sent once. Declining scores better than a wrong answer."""

    name = "omniscience"
    row = FactRow
    label_field = "answer"
    id_field = "question_id"
    published_sample_count = 600
    metric = OMNISCIENCE_METRIC
    scorer: FourGradeScorer = FourGradeScorer()
    prompt = PromptTemplate("{question}")

    @override
    def get_repeat_count(self, requested_count: int | None) -> int:
        return 1

    @override
    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        return [DATASET, *ANSWER_PROMPT.list_assets(assets), *JUDGE_PROMPT.list_assets(assets)]

    @override
    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        path = assets.fetch_file(DATASET)
        samples = self.build_samples(path, self.read_csv_records(path))
        self.system = PromptTemplate(ANSWER_PROMPT.read_prompt(assets))
        if unknown_names := set(self.system.placeholder_names) - {"domain", "topic"}:
            cause = format_unknown_name("placeholder", min(unknown_names), ("domain", "topic"))
            raise InputError(assets.directory / ANSWER_PROMPT.name, None, cause)
        self.scorer = FourGradeScorer(prompt=JUDGE_PROMPT.read_prompt(assets))
        return samples

    @override
    def score_reply(self, row: FactRow, reply: str, context: ScoringContext) -> Score:
        return self.scorer.grade_reply(row.question, row.answer, reply, context.call_judge)

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        """Count the grades. An unusable reply counts as incorrect, not as declined."""
        grades = Counter(attempt.details.get("grade", "incorrect") for attempt in attempts)
        correct_rate, non_hallucination_rate = compute_omniscience_rates([attempt.score or 0.0 for attempt in attempts])
        rates = {"correct_rate": round(correct_rate, 6), "hallucination_rate": round(1 - non_hallucination_rate, 6)}
        return {**{grade: grades[grade] for grade in _GRADE_SCORES}, "total": len(attempts), **rates}

    @override
    def list_task_deviations(self) -> Iterator[str]:
        assert self.system
        yield from ANSWER_PROMPT.list_deviations(self.system.text)
        yield from JUDGE_PROMPT.list_deviations(self.scorer.prompt)
