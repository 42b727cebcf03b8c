"""The typed form of a result's `extras_json`."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, field_validator

from pytest_modeleval.core.limits import MAX_INTEGER


def _validate_think(value: object) -> bool | str:
    """Unlike a union, this reports one error, at the key itself."""
    if not isinstance(value, bool | str):
        raise ValueError("expected true, false or a reasoning level")
    return value


_Count = Annotated[int, Field(ge=0, le=MAX_INTEGER)]
_Think = Annotated[bool | str, PlainValidator(_validate_think)]


class _StoredModel(BaseModel):
    """Known keys are validated without coercion. Other keys are kept, since a later release may add them."""

    model_config = ConfigDict(extra="allow", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Admission(_StoredModel):
    """Whether a model's weights and KV cache fit the memory limit of a suite. An unknown value is None."""

    eligible: bool | None = None
    weights_bytes: _Count
    cache_bytes: _Count | None = None
    #: Copied from the GGUF's metadata, which may hold any type.
    architecture: Any = None
    quantization: str | None = None


class _RequestSettings(_StoredModel):
    """The keys of `settings` whose values are interpreted. The others are only compared for equality."""

    temperature: float | None = None
    think: _Think | None = None
    num_ctx: int | None = None
    max_tokens: int | None = None
    repeats: int | None = None


class ResultExtras(_StoredModel):
    """The keys of `extras_json`, as docs/output.md describes them."""

    # Task metrics
    correct: _Count | None = None
    total: _Count | None = None
    valid_json_rate: float | None = None
    f1: float | None = None
    mean_hallucination_rate: float | None = None
    correct_rate: float | None = None
    hallucination_rate: float | None = None
    metric: str | None = None

    # Attempts
    outcomes: dict[str, _Count] = {}
    n_timed: _Count = 0
    n_reused: _Count = 0
    n_out_of_turn: _Count = 0
    notes: list[str] = []

    # Requests and scoring
    settings: dict[str, Any] = {}
    reasoning_max_tokens: int | None = None
    data_hash: str | None = None
    prompt_hash: str | None = None
    scorer: str | None = None
    embedder: str | None = None
    embedder_digest: str | None = None
    judge: str | None = None
    judge_digest: str | None = None

    # Hashes that a resumed run checks
    request_hash: str | None = None
    scorer_hash: str | None = None
    entry_hash: str | None = None

    # Model and hardware
    template_hash: str | None = None
    accelerator: str | None = None
    weights_mb: _Count | None = None
    vram_resident_method: str | None = None
    vram_peak_method: str | None = None
    ram_peak_method: str | None = None

    # From the candidates file
    family: str | None = None
    size_b: float | None = None
    variant: str | None = None
    quantization: str | None = None
    expected_vram_mb: float | None = None
    tier: str | None = None
    listed_in: str | None = None

    # Suites
    suite: str | None = None
    window: int | None = None
    reasoning: _Think | None = None
    departures: list[str] | None = None
    admission: Admission | None = None

    private: bool = False
    #: The row was written by another harness.
    foreign: bool = False
    #: The fields of `analysis.comparison.Comparison`.
    gate: dict[str, Any] | None = None

    @field_validator("settings")
    @classmethod
    def _validate_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Return `settings` unconverted: baselines store it, so the integer 0 must not become 0.0."""
        _RequestSettings.model_validate(settings)
        return settings
