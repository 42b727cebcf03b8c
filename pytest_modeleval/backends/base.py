"""The interfaces that every backend implements. They do not depend on tasks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import OptInRequiredError
from pytest_modeleval.core.model_info import ModelIdentity, RequestDeviations, RuntimeState, Weights

if TYPE_CHECKING:
    from pytest_modeleval.config.candidates import Candidate
    from pytest_modeleval.config.settings import Settings
    from pytest_modeleval.system.progress import Progress

MULTI_SLOT_MEMORY_WARNING = "the server has {} slots, so its memory is not that of one context"


class Model(Protocol):
    """One model on one server. It is downloaded when it is opened, and in memory after `load`.

    It serves every candidate with the same `model_key`, so it must read `think` and the sampling parameters from each
    `Request`, never from the candidate that opened it.
    """

    #: Whether the server is a managed one, which `restart_server` can restart.
    is_managed: bool = False

    def get_signature(self) -> object:
        """Return the properties of the server and the weights that affect replies and are known before `load`.

        Return None if the weights have no digest.
        """
        return None

    def get_weights(self) -> Weights | None:
        """Return the size and metadata of the weights, or None if unknown. It also works after a failed `load`."""
        return None

    def load(self) -> bool:
        """Load the model into memory. Return whether the growth of device memory can be attributed to this model."""

    def get_identity(self) -> ModelIdentity:
        """Return the tag, the digest and the server of the loaded model."""

    def generate_reply(self, request: Request) -> Reply:
        """Send `request` and return its reply. Up to `get_max_slots` threads may call this concurrently."""

    def get_max_slots(self, slot_limit: int) -> int:
        """Return how many concurrent requests the loaded model can serve, at most `slot_limit`."""
        return 1

    def restart_server(self, slot_count: int) -> None:
        """Restart the managed server with `slot_count` slots."""
        return None

    @property
    def unload_clears_cache(self) -> bool:
        """Whether `unload` clears all of the server's prompt caches."""
        return self.is_managed

    @property
    def allows_retiming(self) -> bool:
        """Whether a prompt that was sent before an isolated request can be timed again after it.

        That holds if the isolated request clears the prompt cache, or if the server reports every cache hit.
        """
        return False

    @property
    def has_crashed(self) -> bool:
        """Whether the managed server has exited or hangs. After `unload`, the next `open_model` starts a new one."""
        return False

    def get_runtime_state(self) -> RuntimeState:
        """Return the context length, the device and the processes of the loaded model."""

    def get_contention_warnings(self, has_timed_requests: bool) -> Sequence[str]:
        """Return warnings about other models that the server has loaded since the last call. Never raises.

        `has_timed_requests` is whether any request since that call was timed.
        """
        return ()

    def get_deviations(self, request: Request) -> RequestDeviations:
        """Return how the request that the server receives differs from `request`."""
        return RequestDeviations()

    def unload(self) -> None:
        """Restore the server to its state before `load`. Never raises."""


class Backend:
    """Opens models on one kind of server. Each process creates one instance, when a cell first needs it."""

    #: Whether a candidate without an endpoint gets a managed server.
    starts_servers: ClassVar[bool] = False
    default_endpoint: ClassVar[str | None] = None

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._progress = progress

    @classmethod
    def is_cloud(cls, endpoint: str, declared_cloud: bool | None) -> bool:
        """Return whether `endpoint` is a cloud service. `declared_cloud` is the candidate's `cloud` key, if set."""
        return bool(declared_cloud)

    def is_managed(self, candidate: Candidate) -> bool:
        """Return whether `open_model` would use a managed server for `candidate`."""
        return self.starts_servers and not candidate.endpoint

    def open_model(self, candidate: Candidate, permission: Permission) -> Model:
        """Find or start a server for `candidate`, and download the model if it is missing and `permission` allows."""
        raise NotImplementedError

    def list_downloads(self, candidate: Candidate, permission: Permission) -> Iterator[str]:
        """Yield what `open_model` would download, and raise those of its errors that need no server to be started."""
        yield from ()

    def close(self) -> None:
        """Stop the servers that this backend started."""


def require_cloud_permission(candidate: Candidate, ollama_entry: Mapping[str, Any], permission: Permission) -> None:
    """Raise OptInRequiredError if Ollama forwards the prompts of `candidate` and `permission` does not allow that.

    `ollama_entry` is the model's entry in Ollama's `/api/tags`.
    """
    if ollama_entry.get("remote_host") and not permission.cloud:
        raise OptInRequiredError(
            f"{candidate.tag} sends its prompts to {ollama_entry['remote_host']}. "
            f"To allow that, run pytest with --modeleval-model={candidate.name}"
        )
