"""Records of what a server reports about a model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

lazy import psutil


@dataclass(frozen=True)
class RuntimeState:
    """The context length, the device and the processes of a loaded model."""

    #: The context length that the server allocated, which can differ from the requested one.
    num_ctx: int | None = None
    #: VRAM usage as the server reports it.
    vram_bytes: int | None = None
    on_gpu: bool | None = None
    #: The fraction of the model that is in VRAM, if it is only partly offloaded.
    gpu_fraction: float | None = None
    #: The UUID of the GPU that the server is pinned to.
    gpu: str | None = None
    #: The server's thread count, if it is known to be set explicitly.
    threads: int | None = None
    #: The server's processes that serve this model. Empty if they are not on this machine.
    processes: Sequence[psutil.Process] = ()
    notes: Sequence[str] = ()
    #: Whether the server's hardware cannot be determined.
    is_hardware_unknown: bool = False
    #: Whether the server saves displaced prompts in host RAM, so that its RSS grows with each request.
    has_host_cache: bool = False

    @property
    def pids(self) -> set[int]:
        """The ids of `processes`."""
        return {process.pid for process in self.processes}


@dataclass(frozen=True)
class RequestDeviations:
    """The differences between a `Request` and what the backend sent."""

    unsent_parameters: Collection[str] = ()
    #: Additional entries for `settings` in the result's extras.
    extra_settings: Mapping[str, Any] = frozendict()
    notes: Sequence[str] = ()
    #: Whether the backend is a user's function, whose own code sets the parameters that it does not accept.
    is_user_function: bool = False


@dataclass(frozen=True)
class ModelIdentity:
    """The model and the server that generate the replies."""

    tag: str
    url: str  # empty for a function backend without an endpoint
    digest: str | None = None
    server_version: str | None = None
    cloud: bool = False
    server_settings: dict[str, Any] = field(default_factory=dict)
    #: The chat template, and everything else that converts messages to the model's prompt.
    template: str | None = None
    weights_bytes: int | None = None


@dataclass(frozen=True)
class Weights:
    """The size of a model's weights, and their GGUF metadata."""

    size_bytes: int
    metadata: dict[str, Any]
