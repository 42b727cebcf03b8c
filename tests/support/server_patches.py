"""Patches that make an in-process run treat the fake server as a local process on a given machine."""

import sys

from pytest_modeleval.backends.http import retry
from pytest_modeleval.backends.llama_cpp import external_model
from pytest_modeleval.backends.ollama import server as ollama_server


def remove_retry_delays(monkeypatch):
    """Retry a transient error twice, as usual, but immediately."""
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0))


def set_server_pid(monkeypatch, pid):
    """Make both local backends find `pid` as the process of any external server."""
    for module in (ollama_server, external_model):
        monkeypatch.setattr(module, "find_server_pid", lambda *_: pid)


def set_ollama_environment(monkeypatch, **variables):
    """Make `variables` the environment of any external Ollama."""
    monkeypatch.setattr(ollama_server, "read_process_environment", lambda _: variables)


def trust_reported_weights(monkeypatch):
    """Accept the `model_path` of an external llama-server although the file is newer than the server's process."""
    monkeypatch.setattr(external_model, "_is_loaded_file", lambda *_: True)


def set_cpu_name(monkeypatch, cpu_name):
    """Make every module that imported `get_cpu_name` see `cpu_name`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("pytest_modeleval.") and "get_cpu_name" in vars(module):
            monkeypatch.setattr(module, "get_cpu_name", lambda: cpu_name)
