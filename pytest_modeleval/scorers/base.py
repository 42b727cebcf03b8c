"""The `Scorer` base class, and the types of its inputs and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pytest_modeleval.core.formatting import convert_to_text
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.validation import ENGLISH, StrictModel, coerce_to_list

type Messages = list[dict[str, str]]
#: Returns the cosine similarity of each text in the first list (rows) to each text in the second (columns).
type SimilarityFunction = Callable[[Sequence[str], Sequence[str]], list[list[float]]]
#: Sends messages and an optional JSON Schema to the judge model. Returns its reply, or "" if that was truncated.
type JudgeFunction = Callable[[Messages, Mapping[str, Any] | None], str]


@dataclass(frozen=True)
class Score:
    """A `value` from 0 to 1, with `details` for samples.jsonl. An unusable reply has the value 0 and no details."""

    value: float
    details: dict[str, Any] = field(default_factory=dict)


class UnparsableReplyError(Exception):
    """The reply does not have the format that the prompt requested."""


def _raise_model_not_loaded(*_: Any) -> Any:
    raise TypeError("a scorer that uses a model must set needs_embedder or needs_judge")


@dataclass(frozen=True, kw_only=True)
class ScoringContext:
    """A scorer's inputs other than the reply and the label. The models are available in `score`, not `read_label`."""

    language: str = ENGLISH
    #: Spreadsheets separate CSV cells with semicolons in locales whose decimal mark is a comma.
    is_semicolon_separated: bool = False
    #: The sample's fields, by normalized name.
    fields: Mapping[str, Any] = field(default_factory=dict)
    #: The messages that were sent to the model.
    messages: Sequence[Mapping[str, str]] = ()
    compute_similarity: SimilarityFunction = _raise_model_not_loaded
    call_judge: JudgeFunction = _raise_model_not_loaded


class Scorer(StrictModel):
    """Base class of all scorers. The pydantic fields of a subclass are its options in task.yaml.

    Baselines store `describe()`, so the name, the fields and the defaults of a released scorer must not change.
    """

    name: ClassVar[str]
    needs_embedder: ClassVar[bool] = False
    needs_judge: ClassVar[bool] = False
    #: Replies with an obvious grade, and their expected scores. They test the judge before its grades are used.
    control_scores: ClassVar[Mapping[str, float]] = frozendict()

    @property
    def requires_label(self) -> bool | None:
        """True if a label is required, False if none is read, and None if `label: none` is allowed."""
        return True

    @property
    def columns(self) -> Sequence[str]:
        """The sample fields that the scorer reads in addition to the label."""
        return ()

    @property
    def label_columns(self) -> Sequence[str]:
        """The sample fields that together form the label. If empty, the task's label field is used."""
        return ()

    def render_placeholders(self, fields: Mapping[str, Any]) -> dict[str, str]:
        """Return the text for those of the prompt's `fields` whose format the scorer depends on."""
        return {}

    def read_label(self, label: Any, context: ScoringContext) -> Any:
        """Convert `label` to the form that `score` takes, with the same result for CSV and JSON input.

        Raise `ValueError` if no reply could match it. By default, return a list of accepted answers.
        """
        items = coerce_to_list(label)
        if isinstance(label, str) and not all(isinstance(item, str) for item in items):
            raise ValueError(f'{label} may be one answer or several; write ["{label}"], or put each answer in quotes')
        if not isinstance(items, list):
            items = [items]
        answers = list(map(convert_to_text, items))
        if not answers or not all(answers):
            raise ValueError(f"is empty or has an empty answer: {label!r}; give at least one answer, and no empty one")
        return answers

    def score(self, reply: str, label: Any, context: ScoringContext) -> Score:
        """Score `reply` against `label`, or raise `UnparsableReplyError`. `reply` is not empty and has no thinking."""
        raise NotImplementedError

    def score_control(self, reply: str, judge: JudgeFunction) -> float:
        """Return the score that `judge` gives to `reply`, which is a key of `control_scores`."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return the name and a hash of the non-default options. Scores are comparable only if this is equal."""
        options = self.model_dump(mode="json", exclude_defaults=True)
        return f"{self.name} {compute_hash(options)[:8]}" if options else self.name
