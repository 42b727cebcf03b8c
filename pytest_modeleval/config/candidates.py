"""A candidate: a model to measure, with its server and request settings."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from pytest_modeleval.core.model_names import is_cloud_tag, normalize_tag
from pytest_modeleval.core.validation import (
    Languages,
    LowercaseString,
    ModelName,
    StrictModel,
    TaskNames,
    Url,
    expand_path,
    validate_path_component,
)

HUB_SCHEME = "hf://"
_HUB_SOURCE_PATTERN = re.compile(r"hf://\w[\w.-]*/\w[\w.-]*((/\w[\w.+-]*)+\.(?i:gguf))?")
# A tier becomes a marker, and these markers would change what a test does.
_RESERVED_TIERS = {
    *("and", "or", "not", "benchmark", "cell", "filterwarnings", "parametrize"),
    *("skip", "skipif", "timeout", "usefixtures", "xfail"),
}

Think = bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"]


def _convert_tier_to_marker(tier: str) -> str:
    marker = re.sub(r"^(?:tier ?)?(\d+)$", r"tier\1", tier)
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", marker) or marker in _RESERVED_TIERS:
        raise ValueError(f"{tier!r} cannot be a marker; use an integer or a single word that is not reserved")
    return marker


def _validate_source(source: str) -> str:
    if "://" in source and not _HUB_SOURCE_PATTERN.fullmatch(source):
        raise ValueError("expected a path, hf://owner/repo or hf://owner/repo/file.gguf")
    expand_path(source)
    return source


def _validate_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("expected the name of an environment variable in uppercase, not the key itself")
    return name


def _validate_tag(tag: str) -> str:
    if not tag.strip() or not tag.isprintable() or tag.startswith("-"):
        raise ValueError("expected the model's name on its server")
    return tag


Tag = Annotated[str, AfterValidator(_validate_tag)]
EnvironmentVariableName = Annotated[str, AfterValidator(_validate_variable_name)]


class Sampling(StrictModel):
    """The `options` of a candidate. Every value is sent, because the defaults differ between servers and models."""

    temperature: NonNegativeFloat = 0
    seed: int = Field(42, ge=0)
    top_k: int = Field(40, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    typical_p: float = Field(1, gt=0, le=1)
    repeat_penalty: float = Field(1, gt=0)
    repeat_last_n: int = Field(64, ge=0)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    max_tokens: PositiveInt | None = None  # None: the task's `max_tokens`


class CandidateKeys(StrictModel):
    """The keys that an entry of candidates.yaml and a resolved `Candidate` have in common."""

    family: str | None = None
    size_b: NonNegativeFloat | None = None
    variant: str | None = None
    quantization: Annotated[str, AfterValidator(validate_path_component)] | None = None
    expected_vram_mb: NonNegativeFloat | None = None
    tier: Annotated[LowercaseString, AfterValidator(_convert_tier_to_marker)] | None = None
    notes: str = ""
    cloud: bool = False
    backend: LowercaseString = "ollama"
    endpoint: Url | None = None
    api_key_env: EnvironmentVariableName | None = None
    source: Annotated[str, AfterValidator(_validate_source)] | None = None
    num_ctx: PositiveInt = 4096
    options: Sampling = Sampling()
    tasks: TaskNames = ()
    languages: Languages = ()
    samples: PositiveInt | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelKey:
    """The fields of a candidate that need a model load. Candidates with equal keys share one load."""

    backend: str
    endpoint: str | None
    api_key_env: str | None
    tag: str
    source: str | None
    quantization: str | None
    num_ctx: int
    is_cloud: bool


class Candidate(CandidateKeys):
    """One model with one `think` value, after the defaults and the options have been applied."""

    tag: Tag
    name: ModelName
    think: Think = False
    #: `max_tokens` from `defaults`. A task.yaml overrides it, but does not override `options.max_tokens`.
    default_max_tokens: PositiveInt | None = None
    #: The keys and options that the candidate or the command line sets. A task overrides none of them.
    explicit_keys: frozenset[str] = frozenset()

    @model_validator(mode="after")
    def _validate_ollama_tag(self) -> Self:
        """Ollama uses the tag as a path in its model store. Other servers may accept any path as a model name."""
        if self.backend == "ollama":
            validate_path_component(self.tag)
        return self

    @model_validator(mode="after")
    def _validate_endpoint_query(self) -> Self:
        if self.backend in ("ollama", "llama.cpp") and "?" in (self.endpoint or ""):
            raise ValueError(f"an endpoint with `?api-version=` needs `backend: openai-compat`, not {self.backend}")
        return self

    def apply_task_defaults(self, num_ctx: int, temperature: float | None = None) -> Candidate:
        """Return a copy with a task's `num_ctx` and `temperature`, except where the candidate sets its own."""
        options = self.options
        if temperature is not None and "temperature" not in self.explicit_keys:
            # Not marked as set: a server may reject a default value, but not a value that the user set.
            values: dict[str, Any] = options.model_dump() | {"temperature": temperature}
            options = Sampling.model_construct(options.model_fields_set - {"temperature"}, **values)
        if "num_ctx" in self.explicit_keys:
            num_ctx = self.num_ctx
        return self.model_copy(update={"options": options, "num_ctx": num_ctx})

    @property
    def model_key(self) -> ModelKey:
        """The key under which the model is loaded."""
        return ModelKey(
            backend=self.backend,
            endpoint=self.endpoint,
            api_key_env=self.api_key_env,
            tag=self.tag,
            source=self.source,
            quantization=self.quantization if self.source else None,
            num_ctx=self.num_ctx,
            is_cloud=self.is_cloud,
        )

    @property
    def has_cloud_tag(self) -> bool:
        """Whether Ollama forwards requests for this tag to its cloud service."""
        return is_cloud_tag(self.tag)

    @property
    def is_cloud(self) -> bool:
        """Whether requests go to a cloud service, which needs an opt-in."""
        return self.cloud or self.tier == "cloud" or self.has_cloud_tag

    @property
    def download_marker(self) -> str | None:
        """The name in `-m` that allows a download. Not `local`, which marks every model that is not cloud."""
        return None if self.tier == "local" else self.tier

    def matches_name(self, names: Collection[str]) -> bool:
        """Return whether `names` contains the name or the tag of this candidate, in any equivalent form."""
        return not {normalize_tag(self.name), normalize_tag(self.tag)}.isdisjoint(map(normalize_tag, names))
