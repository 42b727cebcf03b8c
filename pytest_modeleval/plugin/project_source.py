"""The file from which a run loads its `Project`: candidates.yaml, unless a plugin sets another source."""

import json
from collections.abc import Mapping, Sequence
from typing import Protocol

import pytest

from pytest_modeleval.config.candidate_loader import CandidateLoader
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import Result
from pytest_modeleval.core.yaml_reader import YamlFile
from pytest_modeleval.engine.cells import list_cell_keys
from pytest_modeleval.registry import SUITES, Registry
from pytest_modeleval.tasks.discovery import find_datasets
from pytest_modeleval.tasks.project import Project


class ResultListener(Protocol):
    """Receives each result that the recorder stores."""

    @property
    def summary_lines(self) -> Sequence[str]:
        """The lines to print at the end of the terminal summary."""

    def handle_result(self, result: Result) -> None:
        """Process `result`. A `RunError` fails the run, but does not stop it."""


class ProjectSource(Protocol):
    """A file that describes the models of a run."""

    def get_file_name(self, settings: Settings) -> str:
        """Return the name of the file, for messages."""

    def load_project(self, settings: Settings, registry: Registry) -> Project:
        """Read and validate the project."""

    def read_sections(self, settings: Settings) -> Mapping[str, object]:
        """Return the parts of the file by name. This needs no hook, so it works before collection."""

    def create_result_listeners(self, settings: Settings) -> Sequence[ResultListener]:
        """Return the listeners that write the additional output that the file requests."""


PROJECT_SOURCE = pytest.StashKey[ProjectSource]()


class _CandidatesFile:
    """The default `ProjectSource`: candidates.yaml and the datasets directory."""

    def get_file_name(self, settings: Settings) -> str:
        return settings.candidates.name

    def load_project(self, settings: Settings, registry: Registry) -> Project:
        suite_tasks = [*suite.create_tasks(settings) for suite in SUITES]
        catalog = find_datasets(settings, registry.tasks, registry.scorers, suite_tasks)
        loader = CandidateLoader.read(settings, registry.backends, catalog.selectors)
        listed_candidates = loader.get_listed_candidates()
        return Project(
            candidates=loader.get_selected_candidates(),
            judge=loader.get_judge(),
            long_context_judge=loader.get_judge(num_ctx=None),
            datasets=catalog.datasets,
            listed_candidates=listed_candidates,
            listed_cells=list_cell_keys(listed_candidates, catalog.datasets),
        )

    def read_sections(self, settings: Settings) -> Mapping[str, object]:
        if not settings.candidates.exists():
            return {}
        data = YamlFile(settings.candidates).data
        try:
            entries = {entry.get("name", entry["tag"]): entry for entry in data["candidates"]}
        except AttributeError, KeyError, TypeError:
            raise InputError(settings.candidates, None, "expected a `candidates:` list, each with a `tag`") from None
        return entries | {"defaults": data.get("defaults")}

    def create_result_listeners(self, settings: Settings) -> Sequence[ResultListener]:
        return ()


def get_project_source(config: pytest.Config) -> ProjectSource:
    """Return the source of the run that `config` describes."""
    return config.stash.get(PROJECT_SOURCE, _CandidatesFile())


def create_registry(config: pytest.Config) -> Registry:
    """Call the `pytest_modeleval_*` hooks of the plugins that are registered so far."""
    hook = config.hook
    return Registry(
        hook.pytest_modeleval_tasks(),
        hook.pytest_modeleval_scorers(),
        hook.pytest_modeleval_backends(),
        config.rootpath,
    )


def load_project(config: pytest.Config, settings: Settings) -> Project:
    """Load the project in a process that may have collected no tests, such as the xdist controller."""
    return get_project_source(config).load_project(settings, create_registry(config))


def compute_input_hashes(config: pytest.Config, settings: Settings) -> dict[str, str]:
    """Return a hash of each part of the project's file. Comments and layout do not affect the hashes."""
    sections = get_project_source(config).read_sections(settings)
    return {name: compute_hash(json.dumps(section, sort_keys=True, default=str)) for name, section in sections.items()}
