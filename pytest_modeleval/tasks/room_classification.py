"""The `room_classification` task: assign a note to a category, which the dataset calls a room."""

from collections.abc import Sequence
from typing import Any, override

from pydantic import ValidationInfo, field_validator

from pytest_modeleval.core.results import Attempt
from pytest_modeleval.scorers.base import Score, ScoringContext
from pytest_modeleval.scorers.similarity import EmbeddingSimilarity
from pytest_modeleval.tasks.base import Choices, Row, Text, compute_mean_detail, compute_mean_score
from pytest_modeleval.tasks.classification import ClassificationTask, is_listed
from pytest_modeleval.tasks.prompt_template import PromptTemplate

OTHER_ROOM = "other"
HIGH_SIMILARITY = 0.8
LOW_SIMILARITY = 0.5

_ROLE_INSTRUCTION = "You file an assistant's work notes into rooms. A room is a folder named after its subject."
_SUBJECT_DEFINITION = "what most of the work was about, not something mentioned in passing"
_NOTE_TEMPLATE = "Note by {agent}:\n{session_summary}"


class _NoteRow(Row):
    agent: Text
    session_summary: Text


class ClosedRow(_NoteRow):
    """A note, the rooms to choose from, and the correct room."""

    rooms: Choices
    closed_set_label: Text

    @field_validator("closed_set_label")
    @classmethod
    def _validate_label(cls, label: str, info: ValidationInfo) -> str:
        if "rooms" in info.data and not is_listed(label, [*info.data["rooms"], OTHER_ROOM]):
            raise ValueError(f"{label!r} is not a listed room; use {OTHER_ROOM!r} or one of {info.data['rooms']}")
        return label


class OpenRow(_NoteRow):
    """A note and the reference name of its room."""

    preferred_open_label: Text


class ClosedRooms(ClassificationTask[ClosedRow]):
    """The `closed` mode: choose one of the listed rooms, or `other`."""

    name = "room_classification"
    mode = "closed"
    row = ClosedRow
    label_field = "closed_set_label"
    joins = {"rooms": "room_lists", "closed_set_label": "labels"}
    system = PromptTemplate(
        f"{_ROLE_INSTRUCTION} Choose the one listed room that matches the main subject of the note: "
        f"{_SUBJECT_DEFINITION}. "
        f"When two rooms fit, choose the more specific. When no listed room fits, answer {OTHER_ROOM}. "
        "Reply with the room name alone, exactly as listed."
    )
    prompt = PromptTemplate(_NOTE_TEMPLATE + "\n\nRooms:\n{rooms}\n\nWhich room?")

    @override
    def score_reply(self, row: ClosedRow, reply: str, context: ScoringContext) -> Score:
        value = super().score_reply(row, reply, context).value
        return Score(value, {"in_room_list": is_listed(reply, [*row.rooms, OTHER_ROOM])})

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {**super().summarize(attempts), "in_room_list_rate": compute_mean_detail(attempts, "in_room_list")}


class OpenRooms(ClassificationTask[OpenRow]):
    """The `open` mode: name the room freely. The score is the similarity to the reference name."""

    name = "room_classification"
    mode = "open"
    row = OpenRow
    label_field = "preferred_open_label"
    joins = {"preferred_open_label": "labels"}
    scorer = EmbeddingSimilarity()
    system = PromptTemplate(
        f"{_ROLE_INSTRUCTION} Name the room for this note after its main subject: {_SUBJECT_DEFINITION}. "
        "Use one to three lower-case English words joined by hyphens. Reply with the room name alone."
    )
    prompt = PromptTemplate(_NOTE_TEMPLATE + "\n\nRoom name?")

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {
            "mean_similarity": compute_mean_score(attempts),
            "exact_match_count": sum(attempt.details.get("exact_match", False) for attempt in attempts),
            "high_similarity_count": sum((attempt.score or 0) >= HIGH_SIMILARITY for attempt in attempts),
            "low_similarity_count": sum((attempt.score or 0) < LOW_SIMILARITY for attempt in attempts),
        }
