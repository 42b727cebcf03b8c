"""Fixtures for tests on real servers."""

import importlib
import warnings

import pytest
from project import Project
from real_servers import (
    BACKENDS,
    HF_HOME,
    REPO,
    SETTINGS,
    SILENT_PROGRESS,
    USER_CACHE_DIRECTORY,
    write_smoke_candidates,
)

from pytest_modeleval.backends.weights.resolve import resolve_weights
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.files import get_cache_directory


def pytest_itemcollected(item):
    item.add_marker("real")


@pytest.fixture(scope="session")
def embedder_libraries():
    """Import PyTorch outside pytester, which would unload it after the run."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        importlib.import_module("sentence_transformers")
        importlib.import_module("transformers.models.bert.modeling_bert")


@pytest.fixture
def project(pytester, monkeypatch, _isolate_environment):
    for name in ("servers", "weights", "digests", "devices"):  # shared with the user; replies are not
        (USER_CACHE_DIRECTORY / name).mkdir(parents=True, exist_ok=True)
        (get_cache_directory() / name).symlink_to(USER_CACHE_DIRECTORY / name)
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("STARTED_BY_TEST", str(pytester.path))
    project = Project(pytester)
    write_smoke_candidates(project, *BACKENDS)
    return project


@pytest.fixture
def weights(project):
    return resolve_weights(
        Candidate(tag="a", name="a", source=f"hf://{REPO}", quantization="q8_0"), True, SETTINGS, SILENT_PROGRESS
    )
