"""The `memory_extraction` task: statements worth remembering, scored by the fraction of labels that are covered."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Any, override

from pydantic import BeforeValidator
lazy from scipy.optimize import linear_sum_assignment

from pytest_modeleval.core.results import Attempt
from pytest_modeleval.core.validation import LowercaseString, coerce_to_list
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext
from pytest_modeleval.tasks.base import NestedRow, Row, Text, compute_mean_score, compute_mean_where_defined
from pytest_modeleval.tasks.extraction import (
    ExtractionTask,
    build_prompt,
    format_items,
    format_type_definitions,
    make_type_validator,
    parse_items,
)
from pytest_modeleval.tasks.prompt_template import PromptTemplate

MIN_MATCH_SIMILARITY = 0.6
TYPES = {
    "decision": "a choice that has been made",
    "preference": "what someone likes, or how they want things done",
    "fact": "something that is true and will stay true for a while",
    "opinion": "someone's judgement of how good or right something is",
    "commitment": "a promise to do something",
}


class Memory(NestedRow):
    """A labeled memory."""

    type: Annotated[LowercaseString, make_type_validator(list(TYPES))]
    content: Text


class MemoryRow(Row):
    """A text and the memories in it."""

    text: Text
    memories: Annotated[list[Memory], BeforeValidator(coerce_to_list)]


class _Coverage(Scorer):
    name = "coverage"
    needs_embedder = True

    @override
    def score(self, reply: str, label: list[Memory], context: ScoringContext) -> Score:
        items = parse_items(reply, "memories", "content")
        predicted = [item for item in items if item.text]
        pairs = []
        if predicted and label:
            predicted_texts = [item.text for item in predicted]
            pairs = match_memories(context.compute_similarity(predicted_texts, [memory.content for memory in label]))
        details = {"hallucination_rate": 1 - len(pairs) / len(items) if items else 0.0}
        if pairs:
            details["type_accuracy"] = fmean(predicted[row].type == label[column].type for row, column in pairs)
        coverage = len(pairs) / len(label) if label else float(not items)
        return Score(coverage, details)


class MemoryExtraction(ExtractionTask[MemoryRow]):
    """List the statements of a text that are worth remembering, with their types."""

    name = "memory_extraction"
    row = MemoryRow
    label_field = "memories"
    joins = {"memories": "labels"}
    scorer = _Coverage()
    system = PromptTemplate(
        "List what is worth remembering from the text for later conversations. "
        f"Types:\n{format_type_definitions(TYPES)}\n"
        "Write each memory as one short sentence that stands on its own, in the language of the text. "
        "Leave out small talk and passing remarks.\n"
        'Reply with JSON alone, in this form: {"memories": [{"type": "...", "content": "..."}]}'
    )
    prompt = build_prompt("memories", TYPES)

    @override
    def format_expected(self, row: MemoryRow) -> str:
        return format_items((memory.content, memory.type) for memory in row.memories)

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {
            "mean_coverage": compute_mean_score(attempts),
            "mean_hallucination_rate": compute_mean_where_defined(attempts, "hallucination_rate"),
            "mean_type_accuracy": compute_mean_where_defined(attempts, "type_accuracy"),
            **super().summarize(attempts),
        }


def match_memories(similarities: list[list[float]]) -> list[tuple[int, int]]:
    """Return a maximum one-to-one matching of the rows and columns of `similarities`, as index pairs.

    Each pair has at least `MIN_MATCH_SIMILARITY`, and the total similarity breaks ties. Greedy matching would make the
    score depend on the order of the reply's items.
    """
    pair_bonus = len(similarities)  # one more pair outweighs any gain in similarity
    weights = [[pair_bonus + value if value >= MIN_MATCH_SIMILARITY else 0 for value in row] for row in similarities]
    rows, columns = linear_sum_assignment(weights, maximize=True)
    return [(int(row), int(column)) for row, column in zip(rows, columns, strict=True) if weights[row][column]]
