"""Start a managed Ollama process with a controlled environment."""

import os
from collections.abc import Mapping
from pathlib import Path

from pytest_modeleval.backends.servers.managed import ManagedServer
from pytest_modeleval.config.settings import Settings

HEALTH_PATH = "/api/version"
# The user's variables that a managed server receives. They change replies or memory, so a result records them.
_RECORDED_VARIABLES = ("OLLAMA_FLASH_ATTENTION", "OLLAMA_KV_CACHE_TYPE", "OLLAMA_LLM_LIBRARY", "OLLAMA_VULKAN")
# Also passed to a managed server. A result records their effect: the template, the accelerator and the GPU fraction.
_FORWARDED_VARIABLES = (
    *("OLLAMA_GO_TEMPLATE", "OLLAMA_IGPU_ENABLE", "OLLAMA_GPU_OVERHEAD", "OLLAMA_SCHED_SPREAD"),
    *("OLLAMA_LOAD_TIMEOUT", "LLAMA_ARG_FIT", "LLAMA_ARG_FIT_TARGET"),
)
# Disables llama-server's prompt cache in host RAM and MLX's on disk. Runners inherit Ollama's environment.
_CACHE_OFF_VARIABLES = frozendict(LLAMA_ARG_CACHE_RAM="0", OLLAMA_KV_CACHE_DISK_SIZE="0")


def get_recorded_variables() -> dict[str, str]:
    """Return the user's variables that a managed server receives and that a result records."""
    return {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ}


def get_forwarded_variables() -> dict[str, str]:
    """Return the user's variables that a managed server receives and that a result does not record."""
    return {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}


def build_ollama_variables(
    settings: Settings, store: Path | None, *, allows_cloud: bool = False, slot_count: int = 1
) -> dict[str, str]:
    """Return the variables of a managed Ollama, except OLLAMA_HOST. `store` is the model directory, or the user's."""
    variables = {
        **get_recorded_variables(),
        **get_forwarded_variables(),
        **_CACHE_OFF_VARIABLES,
        "OLLAMA_MODELS": str(store or os.environ.get("OLLAMA_MODELS", "")),
        "OLLAMA_NOPRUNE": "1",
        "OLLAMA_NUM_PARALLEL": str(slot_count),
        "OLLAMA_NO_CLOUD": "0" if allows_cloud else "1",
    }
    if settings.gpu and "vulkan" not in variables.get("OLLAMA_LLM_LIBRARY", ""):
        variables["OLLAMA_VULKAN"] = "0"  # Vulkan ignores CUDA_VISIBLE_DEVICES, and would add the other workers' GPUs
    return variables


def start_ollama_process(program: str, variables: Mapping[str, str], settings: Settings) -> ManagedServer:
    """Run `program serve` with `variables`, and return the server once it is ready."""
    server = ManagedServer(
        lambda port: ([program, "serve"], {**variables, "OLLAMA_HOST": f"127.0.0.1:{port}"}),
        HEALTH_PATH,
        settings.timeout,
        settings.gpu,
    )
    server.redacts_log = settings.has_private_task
    return server
