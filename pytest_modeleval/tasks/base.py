"""The interface of a task: its rows, prompt and scorer. A task is independent of the backend."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.chat import Message, Reply
from pytest_modeleval.core.errors import FieldError, format_validation_error
from pytest_modeleval.core.formatting import convert_to_text, normalize_unicode
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.model_info import Weights
from pytest_modeleval.core.results import Attempt, Result
from pytest_modeleval.core.validation import ENGLISH, coerce_to_list, normalize_field_name
from pytest_modeleval.scorers.base import Messages, Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.json_reply import parse_json
from pytest_modeleval.tasks.prompt_template import PromptTemplate

# NFC, so that a file saved with decomposed accents gives the same prompt and hash. Interned, because choices repeat.
Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1),
    AfterValidator(lambda text: sys.intern(normalize_unicode(text))),
]
Choices = Annotated[list[Text], BeforeValidator(coerce_to_list), Field(min_length=1)]

#: Sends a sample's messages, followed by the given messages, and returns the model's reply.
type GenerateReply = Callable[[Sequence[Message]], Reply]


class Row(BaseModel):
    """A sample's input and label. The sample's hash covers its dump, so the fields of a released row never change."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)


class NestedRow(Row):
    """An object inside a row. Its keys are normalized like the row's."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {normalize_field_name(str(key)): value for key, value in data.items()}


@dataclass(frozen=True)
class Sample:
    """A row with the id and hash that identify it across runs."""

    id: str
    hash: str  # of the input and the label, not the prompt
    row: Row = field(repr=False)  # it may be private

    @classmethod
    def from_row(cls, row: Row, raw_id: object) -> Sample:
        """Create the sample for `row`. Its id is `raw_id`, or the hash if `raw_id` is empty."""
        digest = compute_hash(row.model_dump())
        return cls(normalize_sample_id(raw_id) or digest, digest, row)


def normalize_sample_id(value: object) -> str | None:
    """Return the id field's `value` as text, or None if it is empty."""
    if isinstance(value, float) and value.is_integer():  # a data frame with missing values writes 7 as 7.0
        value = int(value)
    return None if value is None else str(value).strip() or None


@dataclass(frozen=True, kw_only=True)
class SampleSource:
    """The location of a task's data in one language."""

    #: The dataset file. For a suite's task, the directory that may hold its files; it need not exist.
    path: Path
    is_offline: bool
    #: Parses the dataset file at `path`.
    read_dataset: Callable[[], list[Sample]]


class Task[RowT: Row]:
    """One mode of one task. A task.yaml sets attributes on a copy."""

    name: str
    mode = "default"
    #: The language of a dataset file whose name has no language code.
    language = ENGLISH
    system: PromptTemplate | None = None
    prompt: PromptTemplate
    #: An output limit that no valid answer reaches. The candidates' `defaults` override it.
    fallback_max_tokens = 1024
    #: The output limit that the user set for this task. Only a candidate's own `max_tokens` overrides it.
    max_tokens: int | None = None
    json_mode = False
    schema: Mapping[str, Any] | None = None
    fits_schema: Callable[[Any], bool] | None = None
    scorer: Scorer
    #: Whether the user chooses the scorer or its options, which a result must then record.
    scorer_varies = False
    #: Whether a reply that ran out of tokens is scored, instead of counting as wrong.
    scores_truncated_replies = False
    #: Whether loop detection may end a reply. Set it only if no valid answer repeats itself.
    stops_loops = False
    #: Only ids, hashes, extracted answers and scores are stored or shown.
    private = False
    #: The name of the suite that the task belongs to.
    suite: str | None = None
    #: Whether the suite's name selects the task. False if a user's task has that name.
    has_suite_selector = True
    #: Whether the task runs only when an option or a candidate names it.
    is_opt_in = False
    #: Whether `annotate_result` uses its `weights` parameter.
    needs_weights_info = False
    #: The size of the dataset, for a task that can have downloads.
    published_sample_count = 0
    #: The task's own `num_ctx`. If set, it is the only limit on output, thinking included.
    context_tokens: int | None = None
    #: The name of the accuracy formula, or None if accuracy is the mean score.
    metric: str | None = None
    has_tools = False
    #: Whether an attempt can take several requests.
    is_conversation = False
    row: type[RowT]
    label_field: str
    #: Fields that may be in another file of the task's directory, with that file's stem.
    joins: Mapping[str, str]

    @property
    def selectors(self) -> tuple[str, ...]:
        """The names that select this mode in `--modeleval-tasks` or in a candidate's `tasks`."""
        selectors = self.name, f"{self.name}:{self.mode}"
        return (*selectors, self.suite) if self.suite and self.has_suite_selector else selectors

    def list_downloads(self, source: SampleSource) -> list[str]:
        """Describe each file that `load_samples` would download for `source`. Nothing is downloaded."""
        return []

    def load_samples(self, source: SampleSource) -> list[Sample]:
        """Return the samples in `source`, and acquire any resources that scoring needs."""
        return source.read_dataset()

    def close(self) -> None:
        """Release the resources that `load_samples` acquired."""

    def get_repeat_count(self, requested_count: int | None) -> int:
        """Return the number of attempts per sample. `requested_count` is the value of `--modeleval-repeats`."""
        return requested_count or 1

    def apply_defaults(self, candidate: Candidate) -> Candidate:
        """Return `candidate` with this task's defaults for the settings that it does not set explicitly."""
        return candidate

    @property
    def columns(self) -> Sequence[str]:
        """The fields that every sample must have."""
        return list(self.row.model_fields)

    def get_missing_field_hint(self, field_name: str) -> str:
        """Return the suffix of the error message for a sample that lacks `field_name`."""
        return ""

    def find_unfilled_placeholder(self, field_names: Collection[str]) -> str | None:
        """Return an error message if a prompt has a malformed placeholder for one of `field_names`."""
        return None

    def read_row(self, context: ScoringContext) -> RowT:
        """Build a row from `context.fields`. Raise FieldError if a field is invalid."""
        try:
            return self.row.model_validate(context.fields)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            raise FieldError(str(error["loc"][0]), format_validation_error(error)) from None

    def get_placeholder_values(self, row: RowT) -> Mapping[str, str]:
        """Return the text of each prompt placeholder for `row`."""
        return {name: convert_to_text(value) for name, value in row if name != self.label_field}

    def build_messages(self, row: RowT) -> Messages:
        """Return the messages of the first request for `row`."""
        placeholder_values = self.get_placeholder_values(row)
        return self._build_chat(placeholder_values, self.prompt.render(placeholder_values))

    def get_tools(self, row: RowT) -> Sequence[Message]:
        """Return the tools to send with the requests for `row`, in OpenAI's format."""
        return ()

    def run_attempt(self, row: RowT, generate_reply: GenerateReply) -> tuple[Reply, Score | None]:
        """Run one attempt at `row`. Return its reply, and its score unless `score_reply` has to compute that."""
        return generate_reply(()), None

    def build_warm_up_messages(self, text: str) -> Messages:
        """Return the part of the system prompt that all samples share, followed by the user message `text`."""
        return self._build_chat(dict.fromkeys(self.system.placeholder_names, "") if self.system else {}, text)

    def _build_chat(self, placeholder_values: Mapping[str, str], user_text: str) -> Messages:
        system = [{"role": "system", "content": self.system.render(placeholder_values)}] if self.system else []
        return [*system, {"role": "user", "content": user_text}]

    def get_label(self, row: RowT) -> Any:
        """Return the label of `row` in the form that the scorer expects."""
        return [getattr(row, self.label_field)]

    def format_expected(self, row: RowT) -> str | None:
        """Return the label of `row` as reports show it."""
        return str(getattr(row, self.label_field))

    def score_reply(self, row: RowT, reply: str, context: ScoringContext) -> Score:
        """Score `reply`, which has no thinking text, against `row`. May raise UnparsableReplyError."""
        if self.json_mode:
            value = parse_json(reply)
            if self.fits_schema and not self.fits_schema(value):
                raise UnparsableReplyError
        return self.scorer.score(reply, self.get_label(row), context)

    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        """Return the task's own metrics over `attempts`, for `extras_json`."""
        if not self.json_mode:
            return {}
        return {"valid_json_rate": fmean(attempt.outcome == "ok" for attempt in attempts)}

    def list_warnings(self, attempts: Sequence[tuple[RowT, Attempt]]) -> Iterator[str]:
        """Yield warnings about the scores of `attempts`, for the result's `notes`."""
        yield from ()

    def annotate_result(self, result: Result, candidate: Candidate, weights: Weights | None) -> Result:
        """Return `result`, which may be an error or skipped, with the task's additions to `extras_json`.

        `weights` describes the GGUF file of `candidate`. It is None if unknown, or if `needs_weights_info` is false.
        """
        return result


def compute_mean_score(attempts: Sequence[Attempt]) -> float:
    """Return the mean score of `attempts`. An unscored attempt counts as 0."""
    return fmean(attempt.score or 0.0 for attempt in attempts)


def count_correct(attempts: Sequence[Attempt]) -> dict[str, int]:
    """Return the `correct` and `total` keys of `extras_json` for `attempts`."""
    return {"correct": sum(attempt.score == 1 for attempt in attempts), "total": len(attempts)}


def compute_mean_detail(attempts: Sequence[Attempt], name: str) -> float:
    """Return the mean of the detail `name` over all `attempts`. An attempt without it counts as 0."""
    return fmean(attempt.details.get(name, 0) for attempt in attempts)


def compute_mean_where_defined(attempts: Iterable[Attempt], name: str) -> float | None:
    """Return the mean of the detail `name` over the `attempts` that have it, or None if none does."""
    values = [attempt.details[name] for attempt in attempts if name in attempt.details]
    return fmean(values) if values else None
