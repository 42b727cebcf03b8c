import functools
import importlib
import pkgutil
import socket
import warnings
from importlib.metadata import PathDistribution

import pytest
from fake_server import FakeServer
from hypothesis import settings
from mobile_set import prepare_published
from project import Project

import pytest_modeleval

SLOW_LIBRARIES = (
    *("gguf", "huggingface_hub.hf_api", "jinja2", "jsonschema", "multiprocessing.resource_tracker", "rattler"),
    *("rich.console", "rich.table", "scipy.optimize", "huggingface_hub.utils.tqdm", "tenacity"),
)


def import_shared_modules():
    """Import what in-process runs use. pytester unloads a run's imports, which is slow, breaks extension modules and
    discards patches."""
    for module in pkgutil.walk_packages(pytest_modeleval.__path__, "pytest_modeleval."):
        if ".worker_process." not in module.name:
            importlib.import_module(module.name)
    for name in SLOW_LIBRARIES:
        importlib.import_module(name)
    with warnings.catch_warnings(action="ignore"):  # its source has invalid escape sequences
        importlib.import_module("jieba")


def cache_distribution_metadata():
    """Parse each installed distribution's metadata once. pytest reads it on every start, a fifth of a short run."""
    for name in ("metadata", "entry_points", "files"):
        read_value = getattr(PathDistribution, name).fget
        read_cached = functools.cache(lambda path, read_value=read_value: read_value(PathDistribution(path)))
        setattr(PathDistribution, name, property(lambda self, read_cached=read_cached: read_cached(self._path)))


import_shared_modules()
cache_distribution_metadata()
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def closed_port():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path, closed_port):
    """No test reaches the user's Ollama, model store, cache or GPUs, or GitHub."""
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{closed_port}")
    monkeypatch.setenv("MODELEVAL_GITHUB_API_URL", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("MODELEVAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would disable itself in inner runs
    monkeypatch.setattr("pytest_modeleval.system.gpu._list_devices", list)


@pytest.fixture
def server(monkeypatch):
    """A fake server, which answers at OLLAMA_HOST."""
    server = FakeServer()
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    yield server
    server.stop()


@pytest.fixture
def project(pytester, server):
    return Project(pytester)


@pytest.fixture(params=["ollama", "llama.cpp"])
def backend(request, project, server):
    """Runs a test on each protocol."""
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: {request.param}, endpoint: '{server.url}'}}")
    return request.param


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A directory of datasets with the publishers' files, and all that their scorers need."""
    return prepare_published(tmp_path_factory.mktemp("published"))
