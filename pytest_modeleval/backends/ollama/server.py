"""Connect to an external Ollama server, or start a managed one."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pytest_modeleval.backends.http.client import HttpClient, is_reachable
from pytest_modeleval.backends.ollama.runner import OllamaRunner
from pytest_modeleval.backends.servers.install import find_program
from pytest_modeleval.backends.servers.managed import ManagedServer
from pytest_modeleval.backends.servers.ollama_client import ModelEntry, OllamaClient, parse_version
from pytest_modeleval.backends.servers.ollama_process import (
    HEALTH_PATH,
    build_ollama_variables,
    get_forwarded_variables,
    get_recorded_variables,
    start_ollama_process,
)
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.model_names import normalize_tag
from pytest_modeleval.system.downloads import require_disk_space
from pytest_modeleval.system.processes import (
    describe_process_launch,
    find_server_pid,
    get_executable,
    get_inherited_environment,
    read_process_environment,
    select_tuning_variables,
)
from pytest_modeleval.system.progress import Progress

_CONNECTION_HINT = (
    "Start Ollama there with `ollama serve`, correct the endpoint, or pass --modeleval-managed to use a managed server."
)
_DEFAULT_PORT = 11434
# The address to connect to, for a server that listens on all interfaces.
_LOOPBACK_BY_WILDCARD = frozendict({"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"})


@dataclass(frozen=True)
class OllamaServer:
    """A running Ollama. `pid` is None if its process was not found on this machine."""

    api: OllamaClient
    pid: int | None
    #: None for an external server.
    managed_server: ManagedServer | None = None
    #: The user's variables that a managed server received, which a result records.
    recorded_variables: dict[str, str] = field(default_factory=dict)
    #: All variables that were set for a managed server, except OLLAMA_HOST.
    launch_variables: dict[str, str] = field(default_factory=dict)

    @property
    def has_crashed(self) -> bool:
        """Whether this is a managed server that has exited or timed out."""
        return bool(self.managed_server and self.managed_server.has_crashed)

    def close(self) -> None:
        """Close the connections, and stop the server if it is managed."""
        if self.managed_server:
            self.managed_server.stop()
        self.api.http.close()

    def pull_model(self, tag: str, progress: Progress) -> None:
        """Download `tag`, after checking the free disk space if the server's store is on this machine."""

        def check_size(size_bytes: int) -> None:
            if store := self._find_model_store():
                require_disk_space(store, size_bytes, tag)

        try:
            self.api.pull_model(tag, progress, check_size)
        except RunError as error:
            raise RunError(f"{self.api.describe_missing_model(tag)}, and pulling it failed: {error}") from None

    def detect_runner(self, entry: ModelEntry) -> OllamaRunner:
        """Return the runner that this server uses for the model of the /api/tags `entry`."""
        environment = self.launch_variables if self.managed_server else read_process_environment(self.pid)
        return OllamaRunner.detect(entry, parse_version(self.api.get_version()), environment)

    def describe_launch(self) -> list[object]:
        """Return the program and the variables that can change replies, for a model's signature."""
        if not self.managed_server:
            return [self.api.http.url, describe_process_launch(self.pid)]
        return [
            self.managed_server.program,
            self.recorded_variables | get_forwarded_variables(),
            select_tuning_variables(get_inherited_environment()),
        ]

    def get_launch_options(self) -> dict[str, Any] | None:
        """Return the `start_managed_ollama` arguments for this server's program and store, if they can be read."""
        program, store = get_executable(self.pid), self._find_model_store()
        return {"program": program, "store": store} if program and store and os.name == "posix" else None

    def _find_model_store(self) -> Path | None:
        """Return the server's model directory, or None if its environment cannot be read."""
        variables = read_process_environment(self.pid) or {}
        if store := variables.get("OLLAMA_MODELS"):
            return Path(store)
        return Path(variables["HOME"], ".ollama", "models") if "HOME" in variables else None


def connect_to_ollama(url: str, settings: Settings, api_key_env: str | None = None) -> OllamaServer:
    """Return the external server at `url`, without sending a request. `api_key_env` names its key's variable."""
    http = HttpClient(url, settings.timeout, _CONNECTION_HINT, api_key_env)
    return OllamaServer(OllamaClient(http), find_server_pid(url, "ollama"))


def find_external_ollama(settings: Settings, api_key_env: str | None) -> OllamaServer | None:
    """Return the server at OLLAMA_HOST, or None if none responds there."""
    url = parse_ollama_host(os.environ.get("OLLAMA_HOST", ""))
    return connect_to_ollama(url, settings, api_key_env) if is_reachable(url, HEALTH_PATH, api_key_env) else None


def start_managed_ollama(
    settings: Settings,
    progress: Progress,
    *,
    program: str | None = None,
    store: Path | None = None,
    allows_cloud: bool = False,
    slot_count: int = 1,
) -> OllamaServer:
    """Start a managed Ollama. `program` defaults to the one on PATH or in the cache, and `store` to the user's."""
    program = program or find_program("ollama", settings, progress)
    variables = build_ollama_variables(settings, store, allows_cloud=allows_cloud, slot_count=slot_count)
    server = start_ollama_process(program, variables, settings)
    return OllamaServer(OllamaClient(server.http), server.pid, server, get_recorded_variables(), variables)


def is_stored(tag: str) -> bool:
    """Return whether `tag` is in the user's model store, which a managed server uses."""
    store = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama" / "models")
    for directory_name in ("manifests", "manifests-v2"):
        for path in (store / directory_name).glob("*/*/*/*"):
            host, namespace, model, version = path.parts[-4:]
            host = "registry.ollama.ai" if host == "ollama.com" else unquote(host)
            if normalize_tag(f"{host}/{namespace}/{model}:{version}") == normalize_tag(tag):
                return True
    return False


def parse_ollama_host(value: str) -> str:
    """Return the URL for the OLLAMA_HOST `value`. As in Ollama's client, the default port applies without a scheme."""
    value = value.strip().strip("'\"")
    has_scheme = "://" in value
    try:
        if value.count(":") > 1 and "/" not in value and "[" not in value:
            value = f"[{ipaddress.IPv6Address(value)}]"
        parts = urlsplit(value if has_scheme else f"http://{value}")
        port = parts.port or (None if has_scheme else _DEFAULT_PORT)
    except ValueError:
        raise RunError("OLLAMA_HOST is not of the form host, host:port or http://host:port") from None
    host = parts.hostname or ""
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    address = f"{host}:{port}" if port else host
    return f"{parts.scheme}://{address}{parts.path.rstrip('/')}"
