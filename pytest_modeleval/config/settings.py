"""The validated options of one run."""

import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from pytest_modeleval.core.validation import (
    Languages,
    LowercaseString,
    ModelName,
    ModelNames,
    TaskNames,
    Url,
    validate_path_component,
)

GateKind = Annotated[Literal["drop", "drift", "significant"], BeforeValidator(lambda value: str(value).strip().lower())]
_Accuracy = Annotated[float, Field(ge=0, le=1)]


def _parse_values_by_model(value: object) -> object:
    """Parse `NAME=NUMBER,...` into a dict. A number without a name gets the key ""."""
    if not isinstance(value, str):
        return value
    parts = [part.rpartition("=") for part in value.split(",") if part.strip()]
    pairs = [(name.strip(), number.strip()) for name, _, number in parts]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("expected one number such as 12.5, or NAME=NUMBER once for each model")
    return dict(pairs)


def _split_list(value: object) -> object:
    if value is None:
        return ()
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


def _get_first_url(value: object) -> object:
    urls = _split_list(value)
    if urls == []:
        raise ValueError("expected a URL, or a comma-separated list of URLs")
    return urls[0] if isinstance(urls, list) else urls


def _validate_embedder(name: str) -> str:
    """Accept a valid model name, or any path of an existing directory."""
    try:
        validate_path_component(name.removeprefix("ollama:"))
    except ValueError:
        if not Path(name).is_dir():
            raise ValueError(f"{name!r} is neither an existing directory nor a valid model name") from None
    return name


_Embedder = Annotated[str, AfterValidator(_validate_embedder)]
_Urls = Annotated[
    tuple[Url, ...], BeforeValidator(_split_list), AfterValidator(lambda urls: tuple(dict.fromkeys(urls)))
]


class Criteria(BaseModel):
    """The options of the gate and the recommendation. `modeleval report` also accepts them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    gate: GateKind = "drop"
    tolerance: float = 0.01
    max_memory: PositiveFloat | None = None
    max_latency: PositiveFloat | None = None
    min_language: _Accuracy | None = None
    ready_accuracy: _Accuracy = 0.8
    ready_latency: PositiveFloat = 500
    #: By model name. The key "" applies to all other models.
    device_tps: Annotated[dict[str, PositiveFloat], BeforeValidator(_parse_values_by_model)] = {}

    @field_validator("tolerance")
    @classmethod
    def _validate_tolerance(cls, tolerance: float) -> float:
        if not 0 <= tolerance < 1:  # no drop can exceed 1, so such a gate would never fail
            raise ValueError("expected a fraction of at least 0 and less than 1; one point is 0.01")
        return tolerance


class Settings(Criteria):
    """One field per `--modeleval-NAME`. None leaves the choice to each candidate or task."""

    model_config = ConfigDict(extra="forbid")

    candidates: Path
    datasets: Path
    model: ModelNames = ()
    backend: LowercaseString | None = None
    #: The element of `endpoints` that this process uses.
    endpoint: Annotated[Url | None, BeforeValidator(_get_first_url)] = None
    endpoints: _Urls = Field((), validation_alias=AliasChoices("endpoint"))
    tasks: TaskNames = ()
    languages: Languages = ()
    samples: PositiveInt | None = None
    num_ctx: PositiveInt | None = None
    repeats: PositiveInt | None = None
    timeout: float = Field(120, gt=0)
    latency_samples: NonNegativeInt = 20
    slots: PositiveInt | None = None
    embed_model: _Embedder = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    embed_endpoint: Url | None = None
    judge: ModelName | None = None
    managed: bool = False
    offline: bool = False
    output: Path | None = None
    csv: Path | None = None
    baseline: Path | None = None
    update_baseline: bool = False
    fresh: bool = False
    resume: Path | None = None
    plan: bool = False
    qa_config: Path | None = None

    # The following fields are not options.
    #: Identical in all processes of a run, and after the run is resumed.
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex, exclude=True)
    #: The UUID of the GPU to which this worker's managed servers are restricted.
    gpu: str | None = Field(None, exclude=True)
    #: Whether a private task is selected, whose text may appear in a server's log.
    has_private_task: bool = Field(False, exclude=True)

    @property
    def allows_cache_reads(self) -> bool:
        """Whether cache entries of earlier runs may be read."""
        return not (self.fresh or self.update_baseline)

    @property
    def writes_to_baseline(self) -> bool:
        """Whether `output` or `csv`, with any values for its placeholders, could be the path `baseline`."""
        outputs = (re.escape(str(path.resolve())) for path in (self.csv, self.output) if path)
        patterns = (re.sub(r"\\{(language|date|host)\\}", ".+", output) for output in outputs)
        return any(self.baseline and re.fullmatch(pattern, str(self.baseline.resolve())) for pattern in patterns)
