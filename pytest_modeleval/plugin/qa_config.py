"""The pytest side of --modeleval-qa-config. The config.toml is collected as a test module, so it needs no project."""

import types
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.files import read_text
from pytest_modeleval.core.limits import SETTINGS_FILE
from pytest_modeleval.core.results import Result
from pytest_modeleval.plugin.baseline_matcher import BaselineMatcher
from pytest_modeleval.plugin.project_source import PROJECT_SOURCE, ResultListener
from pytest_modeleval.registry import Registry
from pytest_modeleval.suites.qa_config.loader import QaConfig, parse_toml
from pytest_modeleval.suites.qa_config.predictions import PredictionWriter
from pytest_modeleval.tasks.project import Project


def test_cell(result: Result, baseline: BaselineMatcher) -> None:
    """The only test of a config.toml."""
    assert result == baseline


class QaConfigPlugin:
    """Collects the config.toml at `path`, and makes it the run's `ProjectSource`."""

    def __init__(self, config: pytest.Config, path: Path) -> None:
        if not path.is_file():
            raise pytest.UsageError(f"--modeleval-qa-config: there is no file {path}")
        self._path = path
        config.stash[PROJECT_SOURCE] = _QaConfigFile(path)
        if config.args_source != pytest.Config.ArgsSource.ARGS:
            config.args = [str(path)]

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
        """Return a module with `test_cell` if `file_path` is the config.toml and one of the run's test paths."""
        if file_path != self._path or not parent.session.isinitpath(file_path):
            return None
        collector: pytest.Module = pytest.Module.from_parent(parent, path=file_path)
        collector.obj = types.ModuleType(file_path.stem)
        collector.obj.test_cell = test_cell
        return collector


class _QaConfigFile:
    """The `ProjectSource` for the config.toml at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get_file_name(self, settings: Settings) -> str:
        return self._path.name

    def load_project(self, settings: Settings, registry: Registry) -> Project:
        return QaConfig(self._path, settings).load_project(registry.backends)

    def read_sections(self, settings: Settings) -> Mapping[str, object]:
        return parse_toml(self._path, read_text(self._path, SETTINGS_FILE))

    def create_result_listeners(self, settings: Settings) -> Sequence[ResultListener]:
        return [PredictionWriter(QaConfig(self._path, settings).output_path)]
