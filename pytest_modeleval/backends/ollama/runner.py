"""The runner process that Ollama starts for a model: its kind, its prompt caches and its slot count."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import psutil

from pytest_modeleval.backends.servers.ollama_client import SOURCE_BUILD_VERSION, ModelEntry
from pytest_modeleval.system.processes import list_process_tree

# The first Ollama version with each behaviour.
_LLAMA_SERVER_VERSION = (0, 30, 0)
_CACHED_COUNT_VERSION = (0, 33, 3)
_RUNNER_FIELD_VERSION = (0, 40, 0)
_PARALLEL_HYBRID_VERSION = (0, 40, 15)
_PARALLEL_MLX_VERSION = (0, 40, 17)
_DISK_CACHE_VERSION = (0, 40, 22)
_SINGLE_SLOT_FAMILIES = {
    *("mllama", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen3next"),
    *("lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni"),
}


@dataclass(frozen=True)
class OllamaRunner:
    """The runner that Ollama `version` uses for a model of the architecture `family`."""

    kind: Literal["builtin", "llama-server", "mlx"]
    family: str | None
    version: tuple[int, ...]
    #: The server's environment; None if it cannot be read.
    environment: Mapping[str, str] | None

    @classmethod
    def detect(cls, entry: ModelEntry, version: tuple[int, ...], environment: Mapping[str, str] | None) -> Self:
        """Return the runner of the /api/tags `entry`. /api/show omits the runner of an older manifest."""
        details = entry.get("details") or {}
        family = details.get("family")
        if details.get("runner") == "mlx" or details.get("format") == "safetensors":
            return cls("mlx", family, version, environment)
        if details.get("runner") or _LLAMA_SERVER_VERSION <= version < _RUNNER_FIELD_VERSION:
            return cls("llama-server", family, version, environment)
        return cls("builtin", family, version, environment)

    @property
    def has_host_cache(self) -> bool:
        """Whether a prompt that leaves its slot is saved in RAM, and restored for a similar prompt."""
        return self.kind == "mlx" or (self.kind == "llama-server" and not self._is_zero("LLAMA_ARG_CACHE_RAM"))

    @property
    def has_disk_cache(self) -> bool:
        """Whether cached prompts survive an unload."""
        is_supported = self.kind == "mlx" and not self._is_older_than(_DISK_CACHE_VERSION)
        return is_supported and not self._is_zero("OLLAMA_KV_CACHE_DISK_SIZE")

    @property
    def reports_cached_tokens(self) -> bool:
        """Whether a reply is known to include the number of prompt tokens that came from a cache."""
        return self.version >= _CACHED_COUNT_VERSION

    @property
    def requires_single_slot(self) -> bool:
        """Whether this version ignores OLLAMA_NUM_PARALLEL for the model."""
        if self.kind == "mlx":
            return self._is_older_than(_PARALLEL_MLX_VERSION)
        return self.family in _SINGLE_SLOT_FAMILIES and self._is_older_than(_PARALLEL_HYBRID_VERSION)

    @property
    def slot_count(self) -> int | None:
        """The number of slots; None if the environment cannot be read, or if MLX chooses the number."""
        if self.requires_single_slot:
            return 1
        if self.environment is None:
            return None
        value = self.environment.get("OLLAMA_NUM_PARALLEL", "")
        if value.isdecimal() and int(value) > 0:
            return int(value)
        return None if self.kind == "mlx" else 1

    def _is_older_than(self, version: tuple[int, ...]) -> bool:
        return SOURCE_BUILD_VERSION < self.version < version

    def _is_zero(self, variable_name: str) -> bool:
        return (self.environment or {}).get(variable_name) == "0"


def list_model_processes(server_pid: int | None, weights_path: str | None, loaded_count: int) -> list[psutil.Process]:
    """Return the processes of the server `server_pid`, without the runners of models other than `weights_path`.

    If no runner matches and `loaded_count` shows more than one model in memory, return an empty list.
    """
    shared_processes, runners, matching_runners = [], [], []
    for process in list_process_tree(server_pid):
        with contextlib.suppress(psutil.Error):
            command = process.cmdline()
            if model_argument := dict(itertools.pairwise(command)).get("--model"):
                runners.append(process)
                if _is_same_model(model_argument, weights_path):
                    matching_runners.append(process)
            elif command:
                shared_processes.append(process)
    if runners and not matching_runners:  # as when Ollama had to copy a split GGUF
        return [*shared_processes, *runners] if loaded_count == 1 else []
    return [*shared_processes, *matching_runners]


def _is_same_model(argument: str, weights_path: str | None) -> bool:
    """Compare a runner's `--model` with the Modelfile's FROM. A split GGUF is loaded through links to its blobs."""
    with contextlib.suppress(OSError):
        return weights_path is not None and (argument == weights_path or Path(argument).samefile(weights_path))
    return False
