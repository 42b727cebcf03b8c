"""Choose an Ollama server for a candidate, and pull or import its model."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import override

from pytest_modeleval.backends.base import Backend, require_cloud_permission
from pytest_modeleval.backends.ollama.model import OllamaModel
from pytest_modeleval.backends.ollama.server import (
    OllamaServer,
    connect_to_ollama,
    find_external_ollama,
    is_stored,
    start_managed_ollama,
)
from pytest_modeleval.backends.servers.install import list_missing_programs
from pytest_modeleval.backends.servers.ollama_client import ModelEntry
from pytest_modeleval.backends.weights.resolve import list_weights_downloads, resolve_weights
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import Permission, require_download_permission
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.model_names import normalize_tag
from pytest_modeleval.system.file_digests import compute_weights_digest
from pytest_modeleval.system.progress import Progress


class Ollama(Backend):
    """The `ollama` backend. Its servers are shared by all models, and run until `close`."""

    starts_servers = True

    def __init__(self, settings: Settings, progress: Progress) -> None:
        super().__init__(settings, progress)
        #: Keyed by the arguments of `get_server`.
        self._servers: dict[tuple[str | None, str | None, bool], OllamaServer] = {}
        self._mlx_server: OllamaServer | None = None

    def get_server(self, endpoint: str | None, api_key_env: str | None = None, is_cloud: bool = False) -> OllamaServer:
        """Return the external server at `endpoint` or OLLAMA_HOST, or else a managed one, restarted after a crash.

        `api_key_env` names the variable with the key. A managed server serves cloud tags only if `is_cloud`.
        """
        key = (endpoint, api_key_env, is_cloud)
        if key in self._servers and self._servers[key].has_crashed:
            self._servers.pop(key).close()
        if key not in self._servers:
            server = self._find_external_server(endpoint, api_key_env)
            self._servers[key] = server or start_managed_ollama(self._settings, self._progress, allows_cloud=is_cloud)
        return self._servers[key]

    @override
    def is_managed(self, candidate: Candidate) -> bool:
        key = (candidate.endpoint, candidate.api_key_env, candidate.is_cloud)
        if server := self._servers.get(key):
            return server.managed_server is not None
        if external_server := self._find_external_server(candidate.endpoint, candidate.api_key_env):
            self._servers[key] = external_server
        return external_server is None

    def _find_external_server(self, endpoint: str | None, api_key_env: str | None) -> OllamaServer | None:
        if endpoint:
            return connect_to_ollama(endpoint, self._settings, api_key_env)
        return None if self._settings.managed else find_external_ollama(self._settings, api_key_env)

    @override
    def list_downloads(self, candidate: Candidate, permission: Permission) -> Iterator[str]:
        if server := self._find_external_server(candidate.endpoint, candidate.api_key_env):
            with contextlib.closing(server):
                is_installed = normalize_tag(candidate.tag) in server.api.list_installed_models()
        else:
            yield from list_missing_programs(["ollama"], self._settings)
            is_installed = is_stored(candidate.tag)
        if candidate.source:
            yield from list_weights_downloads(candidate, permission.download, self._settings)
        elif not is_installed:
            reason = f"Ollama has no model {candidate.tag}"
            require_download_permission(candidate, permission.download, self._settings, reason)
            yield f"{candidate.tag}, by Ollama"

    @override
    def open_model(self, candidate: Candidate, permission: Permission) -> OllamaModel:
        server = self.get_server(candidate.endpoint, candidate.api_key_env, candidate.is_cloud)
        server.api.require_supported_version()
        tag, entry = self._ensure_installed(server, candidate, permission)
        require_cloud_permission(candidate, entry, permission)

        start_server = functools.partial(start_managed_ollama, self._settings, self._progress)
        # No request bypasses MLX's disk cache, so a rerun on an external server would be neither timed nor isolated.
        is_replaceable = not (candidate.endpoint or server.managed_server)
        needs_replacement = is_replaceable and server.detect_runner(entry).has_disk_cache
        if needs_replacement and (launch_options := server.get_launch_options()):
            start_server = functools.partial(start_server, **launch_options)
            if not self._mlx_server or self._mlx_server.has_crashed:
                self._close_mlx_server()
                self._mlx_server = start_server()
            server = self._mlx_server
        return OllamaModel(server, candidate.model_key, tag, entry, start_server, self._settings)

    def _ensure_installed(
        self, server: OllamaServer, candidate: Candidate, permission: Permission
    ) -> tuple[str, ModelEntry]:
        """Import or pull the model of `candidate` if `server` lacks it. Return its tag and its /api/tags entry."""
        installed_models = server.api.list_installed_models()
        tag = candidate.tag
        if candidate.source:
            weights_path = resolve_weights(candidate, permission.download, self._settings, self._progress)
            # The tag is in our namespace and includes the digest, so that no existing tag is overwritten.
            name = re.sub(r"[^a-z0-9_.-]", "-", tag.lower())[:60]
            tag = f"modeleval/{name}:{compute_weights_digest(weights_path)[:12]}"
            if tag not in installed_models:
                with self._progress.show_step(f"adding {tag} to Ollama"):
                    server.api.create_model(tag, {"model.gguf": weights_path})
        elif normalize_tag(tag) not in installed_models:
            reason = server.api.describe_missing_model(tag)
            require_download_permission(candidate, permission.download, self._settings, reason)
            server.pull_model(tag, self._progress)
        if normalize_tag(tag) not in installed_models:
            installed_models = server.api.list_installed_models()
        return tag, installed_models.get(normalize_tag(tag), {})

    def _close_mlx_server(self) -> None:
        server, self._mlx_server = self._mlx_server, None
        if server:
            server.close()

    @override
    def close(self) -> None:
        self._close_mlx_server()
        while self._servers:
            _, server = self._servers.popitem()
            server.close()
