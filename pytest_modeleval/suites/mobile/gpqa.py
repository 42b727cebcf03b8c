"""GPQA Diamond (Rein and others, 2023), whose terms forbid publishing its text.

The prompt and the patterns are Artificial Analysis's, copied from Liquid AI's pipette-scores.
"""

import re
from collections.abc import Iterable, Mapping
from typing import override

from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.suites.mobile.assets import AssetStore, HubAsset, PinnedAsset
from pytest_modeleval.suites.mobile.base import MobileTask
from pytest_modeleval.tasks.base import Row, Sample, Text
from pytest_modeleval.tasks.prompt_template import PromptTemplate

DATASET = HubAsset(
    "gpqa_diamond.csv",
    "https://huggingface.co/datasets/Idavidrein/gpqa/resolve/633f5ee89ab8ad4522a9f850766b73f62147ffdd/gpqa_diamond.csv",
    "41d1213cd7a4998605a26c2798500652572007161b3a92817ba46b35befcd305",
    any_name=True,
)
_LETTERS = ("A", "B", "C", "D")
_PATTERNS = (
    r"(?i)\A([A-Z])\Z",
    r"(?i)[*_]{0,2}Answer[*_]{0,2}\s*:[\s*_]{0,2}\s*([A-Z])(?![a-zA-Z0-9])",
    r"\\boxed\{(?=[^}]*+\})[^}]*([A-Z])[^}]*\}",  # the lookahead only saves time on a box that never closes
    r"(?i)answer is ([A-Z])",
    r"(?i)answer is \(([A-Z])",
    r"([A-Z])\)\s*[^A-Z]*",
    r"(?i)([A-Z])\s+is\s+the\s+correct\s+answer",
    r"([A-Z])\s*$",
    r"([A-Z])\s*\.",
    r"([A-Z])\s*[^\w]",
)


def extract_letter(reply: str) -> str | None:
    """Return the answer letter in `reply`: the last match of the first pattern whose last match is A to D."""
    for pattern in _PATTERNS:
        if (matches := re.findall(pattern, reply.strip())) and matches[-1].upper() in _LETTERS:
            return str(matches[-1].upper())
    return None


class LetterScorer(Scorer):
    """Compares the letter in the reply with the label."""

    name = "answer letter"

    @override
    def score(self, reply: str, label: str, context: ScoringContext) -> Score:
        if not (letter := extract_letter(reply)):
            raise UnparsableReplyError
        return Score(float(letter == label), {"answer": letter})


class GpqaRow(Row):
    """A question with its four options."""

    question: Text
    correct_answer: Text
    incorrect_answer_1: Text
    incorrect_answer_2: Text
    incorrect_answer_3: Text

    @property
    def option_order(self) -> list[int]:
        """The option indexes in display order, where 0 is the correct answer. It depends only on the question."""
        return sorted(range(len(_LETTERS)), key=lambda option: compute_hash([self.question, option]))


class Gpqa(MobileTask[GpqaRow]):
    """Multiple-choice science questions."""

    name = "gpqa_diamond"
    row = GpqaRow
    id_field = "record_id"
    published_sample_count = 198
    private = True
    scorer = LetterScorer()
    prompt = PromptTemplate(
        "Answer the following multiple choice question. The last line of your response should be in the following "
        "format: 'Answer: A/B/C/D' (e.g. 'Answer: A').\n\n{question}\n\nA) {a}\nB) {b}\nC) {c}\nD) {d}"
    )

    @override
    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        return [DATASET]

    @override
    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        path = assets.fetch_file(DATASET)
        return self.build_samples(path, self.read_csv_records(path))

    @override
    def get_placeholder_values(self, row: GpqaRow) -> Mapping[str, str]:
        options = row.correct_answer, row.incorrect_answer_1, row.incorrect_answer_2, row.incorrect_answer_3
        return {"question": row.question} | {
            letter.lower(): options[option] for letter, option in zip(_LETTERS, row.option_order, strict=True)
        }

    @override
    def get_label(self, row: GpqaRow) -> str:
        return _LETTERS[row.option_order.index(0)]

    @override
    def format_expected(self, row: GpqaRow) -> str:
        return self.get_label(row)
