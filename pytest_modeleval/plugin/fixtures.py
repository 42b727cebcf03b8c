"""The fixtures. Every pytest run loads this module, so they only delegate to code that is imported on demand."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_modeleval.config.candidates import Candidate
    from pytest_modeleval.core.results import Result
    from pytest_modeleval.engine.cells import Cell
    from pytest_modeleval.engine.model_handle import ModelHandle
    from pytest_modeleval.plugin.baseline_matcher import BaselineMatcher
    from pytest_modeleval.plugin.execution import Execution

#: The fixture over which tests are parametrized: a cell, or a candidate if the test requests only `model`.
PARAMETER_FIXTURE = "_modeleval_parameter"


def find_requested_fixtures(metafunc: pytest.Metafunc) -> set[str]:
    """Return which of `cell`, `result` and `model` resolve to this plugin. A project's own fixtures take precedence."""
    if PARAMETER_FIXTURE not in metafunc.fixturenames:
        return set()

    def resolves_to_plugin(name: str) -> bool:
        # Only this private table shows that a name was overridden, or parametrized by another hook.
        for definition in reversed(metafunc._arg2fixturedefs.get(name, ())):
            if PARAMETER_FIXTURE in definition.argnames or name not in definition.argnames:
                return PARAMETER_FIXTURE in definition.argnames
        return False

    return set(filter(resolves_to_plugin, ("cell", "result", "model")))


def _get_execution(request: pytest.FixtureRequest) -> Execution:
    execution: Execution = request.getfixturevalue("_modeleval_execution")
    return execution


@pytest.fixture(scope="session")
def _modeleval_execution(request: pytest.FixtureRequest) -> Iterator[Execution]:
    from pytest_modeleval.plugin.execution import Execution

    execution = request.config.stash[Execution.KEY]
    yield execution
    execution.close()


@pytest.fixture
def _modeleval_parameter(request: pytest.FixtureRequest) -> Cell | Candidate:
    if not hasattr(request, "param"):
        pytest.fail("request `cell`, `result` or `model` as an argument, so that the test is parametrized", False)
    parameter: Cell | Candidate = request.param
    return parameter


@pytest.fixture
def cell(_modeleval_parameter: Cell) -> Cell:
    """The test's model, task, mode and language. Requesting it loads no model."""
    return _modeleval_parameter


@pytest.fixture
def result(_modeleval_parameter: Cell, request: pytest.FixtureRequest) -> Result:
    """The cell's row of results.csv as attributes, and its `samples`."""
    return _get_execution(request).get_result(_modeleval_parameter, request)


@pytest.fixture
def model(_modeleval_parameter: Cell | Candidate, request: pytest.FixtureRequest) -> ModelHandle:
    """The loaded model: its `url`, its `tag` and a `chat` method."""
    return _get_execution(request).get_model(_modeleval_parameter, request.node)


@pytest.fixture
def baseline() -> BaselineMatcher:
    """Equals `result` unless it drifted from --modeleval-baseline. Without a baseline, it equals any result."""
    from pytest_modeleval.plugin.baseline_matcher import BaselineMatcher

    return BaselineMatcher()
