"""The result of a cell, and the attempts that it consists of."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from pytest_modeleval.core.extras import ResultExtras

Outcome = Literal["ok", "empty", "unparsable", "out_of_tokens", "too_long", "looped"]
Status = Literal["ok", "drift", "error", "skipped"]
#: The model, task, mode and language.
type CellKey = tuple[str, str, str, str]
CLOUD_HOST = "cloud"
#: Prefixes of the `error` column for failures that neither the model nor its server caused.
SCORING_FAILED, JUDGE_FAILED = "scoring failed: ", "the judge: "
DATE_FORMAT = "%Y-%m-%d %H:%M:%S UTC"
_MIN_SCORE_CHANGE = 1e-4


@dataclass(frozen=True, kw_only=True, slots=True)
class Attempt:
    """One reply to one sample. Only a timed attempt has timings."""

    id: str
    hash: str
    repeat: int
    reply: str
    thinking: str = ""
    outcome: Outcome
    score: float | None  # None: the scorer failed before it reached this reply
    details: dict[str, Any] = field(default_factory=dict)
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    ttft_ms: float | None = None
    tps: float | None = None
    e2e_ms: float | None = None
    input: str | None = None
    expected: str | None = None
    prompt_hash: str | None = None
    #: The request was sent with an empty prompt cache. Any timings are those of an earlier, ordinary request.
    isolated: bool = False
    #: The reply came from the cache, and so has no timings.
    reused: bool = False
    #: The request ran concurrently with others, or after cached replies, so another run may get a different reply.
    out_of_turn: bool = False
    baseline_reply: str | None = None
    baseline_score: float | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        """The sample id, sample hash and repeat index, which identify the attempt across runs."""
        return self.id, self.hash, self.repeat

    def attach_baseline(self, baseline: Attempt | None) -> Attempt:
        """Return a copy with the reply and score of `baseline`, the recorded attempt that has the same key."""
        reply, score = (baseline.reply, baseline.score) if baseline else (None, None)
        return replace(self, baseline_reply=reply, baseline_score=score)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name, without the deep copy that `dataclasses.asdict` makes."""
        return {name: getattr(self, name) for name in self.__slots__}

    @property
    def change(self) -> float:
        """The score minus the baseline's score; 0 without a baseline."""
        return 0.0 if self.baseline_score is None else compute_score_change(self.baseline_score, self.score or 0.0)


def format_cell_id(key: CellKey) -> str:
    """Return `key` as it appears in a node id: `[model][task][mode][language]`."""
    return f"[{']['.join(key)}]"


def compute_score_change(old: float, new: float) -> float:
    """Return `new - old`, or 0 if it is negligible: the last digits of a similarity vary with the processor."""
    return new - old if abs(new - old) >= _MIN_SCORE_CHANGE else 0.0


def compute_sample_scores(attempts: Iterable[Attempt]) -> dict[tuple[str, str], float]:
    """Return the mean score of each sample in `attempts` over its repeats, keyed by sample id and hash."""
    scores = defaultdict(list)
    for attempt in attempts:
        scores[attempt.id, attempt.hash].append(attempt.score or 0.0)
    return {sample: fmean(repeats) for sample, repeats in scores.items()}


@dataclass(frozen=True, repr=False)
class Result:
    """A row of results.csv, in column order, and its samples. An unmeasured metric is None."""

    model_tag: str
    task: str
    mode: str
    language: str
    n_samples: int | None = None
    accuracy: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p95_ms: float | None = None
    tps_p50: float | None = None
    tps_p95: float | None = None
    e2e_p50_ms: float | None = None
    e2e_p95_ms: float | None = None
    vram_resident_mb: int | None = None
    vram_peak_mb: int | None = None
    host: str | None = None
    gpu: str | None = None
    ollama_version: str | None = None
    run_date: str = field(default_factory=lambda: datetime.now(UTC).strftime(DATE_FORMAT))
    error: str | None = None
    extras_json: str = "{}"
    backend: str | None = None
    status: Status = "ok"
    accuracy_low: float | None = None
    accuracy_high: float | None = None
    n_unusable: int | None = None
    ram_peak_mb: int | None = None
    digest: str | None = None
    server_version: str | None = None
    samples: tuple[Attempt, ...] = ()

    @property
    def key(self) -> CellKey:
        return self.model_tag, self.task, self.mode, self.language

    @property
    def cell_id(self) -> str:
        return format_cell_id(self.key)

    @property
    def is_cloud(self) -> bool:
        return self.host == CLOUD_HOST

    @property
    def is_private(self) -> bool:
        return self.typed_extras.private

    @property
    def metric(self) -> str | None:
        """The name of the accuracy formula, or None if accuracy is the mean score."""
        return self.typed_extras.metric

    @cached_property
    def extras(self) -> dict[str, Any]:
        """`extras_json` as a dictionary, for users' tests."""
        return dict(json.loads(self.extras_json))

    @cached_property
    def typed_extras(self) -> ResultExtras:
        """`extras_json` as a validated model. `storage` rejects a file for which this would raise."""
        return ResultExtras.model_validate(json.loads(self.extras_json))

    @cached_property
    def scores(self) -> dict[tuple[str, str], float]:
        """The mean score of each sample, keyed by sample id and hash."""
        return compute_sample_scores(self.samples)

    def with_extras(self, **values: object) -> Result:
        """Return a copy with `values` added to `extras_json`."""
        return replace(self, extras_json=json.dumps(json.loads(self.extras_json) | values))

    def __repr__(self) -> str:
        return f"<Result {self.cell_id} {self.status}, accuracy {self.accuracy}>"

    def to_json(self) -> str:
        """Serialize as ASCII: a reply can contain a lone surrogate, which xdist cannot transfer."""
        return json.dumps({name: getattr(self, name) for name in (*COLUMNS, "samples")}, default=Attempt.as_dict)

    @classmethod
    def from_json(cls, text: str) -> Result:
        """Parse `text`, the output of `to_json`."""
        values = json.loads(text)
        return cls(**values | {"samples": tuple(Attempt(**attempt) for attempt in values["samples"])})


COLUMNS = tuple(column.name for column in fields(Result) if column.name != "samples")
KEY_COLUMNS = COLUMNS[:4]


def format_task_name(result: Result) -> str:
    """Return `task:mode` for `result`, or only the task if the mode is the default."""
    return result.task if result.mode == "default" else f"{result.task}:{result.mode}"
