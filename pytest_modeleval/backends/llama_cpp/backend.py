"""Open a candidate on the llama-server at its `endpoint`, or on a managed one that loads its `source`."""

from collections.abc import Iterator
from typing import override

from pytest_modeleval.backends.base import Backend, Model
from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.llama_cpp.external_model import ExternalServerModel, RouterModel
from pytest_modeleval.backends.llama_cpp.managed_model import ManagedServerModel
from pytest_modeleval.backends.servers.install import find_program, list_missing_programs
from pytest_modeleval.backends.weights.gguf_metadata import get_architecture_value, read_metadata
from pytest_modeleval.backends.weights.resolve import list_weights_downloads, resolve_weights
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.core.errors import RunError

_CONNECTION_HINT = "Start llama-server there, correct the endpoint, or give the candidate a `source` and no endpoint."


class LlamaCpp(Backend):
    """The `llama.cpp` backend. Each managed server serves one model, and stops when that is unloaded."""

    starts_servers = True

    @override
    def open_model(self, candidate: Candidate, permission: Permission) -> Model:
        if candidate.endpoint:
            http = self._create_client(candidate.endpoint, candidate.api_key_env)
            is_router = http.request_json("/props").get("role") == "router"
            model_type = RouterModel if is_router else ExternalServerModel
            return model_type(candidate.model_key, http)
        _require_source(candidate)
        weights_path = resolve_weights(candidate, permission.download, self._settings, self._progress)
        metadata = read_metadata(weights_path)
        if not any(key.startswith("tokenizer.chat_template") for key in metadata):
            raise RunError(f"{candidate.source} has no chat template, so llama-server would guess one")
        program = find_program("llama-server", self._settings, self._progress)
        # The server would limit a request to the trained length, but allocate memory for all of `num_ctx`.
        num_ctx = min(candidate.num_ctx, get_architecture_value(metadata, "context_length") or candidate.num_ctx)
        return ManagedServerModel(candidate.model_key, program, weights_path, num_ctx, self._settings)

    @override
    def list_downloads(self, candidate: Candidate, permission: Permission) -> Iterator[str]:
        if candidate.endpoint:
            self._create_client(candidate.endpoint, candidate.api_key_env).close()  # validates the API key's variable
            return
        _require_source(candidate)
        yield from list_weights_downloads(candidate, permission.download, self._settings)
        yield from list_missing_programs(["llama-server"], self._settings)

    def _create_client(self, endpoint: str, api_key_env: str | None) -> HttpClient:
        return HttpClient(endpoint, self._settings.timeout, _CONNECTION_HINT, api_key_env)


def _require_source(candidate: Candidate) -> None:
    if not candidate.source:
        raise RunError(
            f"llama.cpp cannot fetch {candidate.tag} by name: give it a `source` in candidates.yaml, "
            "or pass --modeleval-endpoint"
        )
