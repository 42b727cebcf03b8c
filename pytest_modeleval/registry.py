"""The built-in tasks, scorers, backends and suites, and the registry that merges the results of the hooks.

The built-ins reach a run through the same hooks as those of a user.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_modeleval.core.errors import ConfigurationError
from pytest_modeleval.suites.base import Suite
from pytest_modeleval.suites.mobile.suite import MobileSuite
lazy from pytest_modeleval.backends.base import Backend
lazy from pytest_modeleval.backends.function import create_function_backend
lazy from pytest_modeleval.backends.hosted.anthropic import AnthropicBackend
lazy from pytest_modeleval.backends.hosted.openai import OpenAiCompatBackend
lazy from pytest_modeleval.backends.llama_cpp.backend import LlamaCpp
lazy from pytest_modeleval.backends.ollama.backend import Ollama
lazy from pytest_modeleval.scorers.base import Scorer
lazy from pytest_modeleval.scorers.chinese import ChineseF1
lazy from pytest_modeleval.scorers.function import create_function_scorer
lazy from pytest_modeleval.scorers.judge import Judge
lazy from pytest_modeleval.scorers.multiple_choice import MultipleChoice
lazy from pytest_modeleval.scorers.number import Number
lazy from pytest_modeleval.scorers.similarity import EmbeddingSimilarity
lazy from pytest_modeleval.scorers.structured import JsonFields, SetF1
lazy from pytest_modeleval.scorers.text import Contains, Exact, Regex, TokenF1
lazy from pytest_modeleval.tasks.base import Task
lazy from pytest_modeleval.tasks.calibration import Calibration
lazy from pytest_modeleval.tasks.chinese_qa import ChineseQa
lazy from pytest_modeleval.tasks.definition import (
    DefinitionSource,
    define_task,
    normalize_scorer_name,
    validate_task_name,
)
lazy from pytest_modeleval.tasks.entity_extraction import EntityExtraction
lazy from pytest_modeleval.tasks.memory_extraction import MemoryExtraction
lazy from pytest_modeleval.tasks.room_classification import ClosedRooms, OpenRooms

SUITES: tuple[Suite, ...] = (MobileSuite(),)


def get_builtin_tasks() -> dict[str, list[Task[Any]]]:
    """Return the modes of each built-in task, by task name."""
    tasks: list[list[Task[Any]]] = [
        [Calibration()],
        [ClosedRooms(), OpenRooms()],
        [EntityExtraction()],
        [MemoryExtraction()],
        [ChineseQa()],
    ]
    return {modes[0].name: modes for modes in tasks}


def get_builtin_scorers() -> dict[str, type[Scorer]]:
    """Return the built-in scorer classes by name."""
    text_scorers = (Exact, Contains, Regex, Number, MultipleChoice, TokenF1, ChineseF1)
    scorers: list[type[Scorer]] = [*text_scorers, JsonFields, SetF1, EmbeddingSimilarity, Judge]
    return {scorer.name: scorer for scorer in scorers}


def get_builtin_backends() -> dict[str, type[Backend]]:
    """Return the built-in backend classes by name."""
    return {
        "ollama": Ollama,
        "llama.cpp": LlamaCpp,
        "openai-compat": OpenAiCompatBackend,
        "anthropic": AnthropicBackend,
    }


class Registry:
    """Tasks, scorers and backends by name. A user's functions and definitions are converted to these types.

    `tasks`, `scorers` and `backends` each hold the results of one hook, that of the last registered plugin first.
    Paths in a task definition are relative to `root`.
    """

    def __init__(self, tasks: Sequence[object], scorers: Sequence[object], backends: Sequence[object], root: Path):
        self._root = root
        self.scorers: dict[str, type[Scorer]] = {
            name: scorer if _is_subclass(scorer, Scorer) else create_function_scorer(name, scorer)
            for name, scorer in _merge_hook_results("scorers", scorers, normalize_scorer_name).items()
        }
        self.backends: dict[str, type[Backend]] = {
            name: backend if _is_subclass(backend, Backend) else create_function_backend(name, backend)
            for name, backend in _merge_hook_results("backends", backends, str.lower).items()
        }
        self.tasks: dict[str, Sequence[Task[Any]]] = {
            name: task if isinstance(task, list) else self._define_task(name, task)
            for name, task in _merge_hook_results("tasks", tasks, str.lower).items()
        }

    def _define_task(self, name: str, definition: object) -> Sequence[Task[Any]]:
        def make_error(location: Sequence[str | int], cause: str) -> ConfigurationError:
            return ConfigurationError(f"pytest_modeleval_tasks: {name}: {cause}")

        try:
            validate_task_name(name)
        except ValueError as error:
            raise make_error((), str(error)) from None
        return define_task(name, definition, DefinitionSource(make_error, self._root, self.scorers))


def _is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _merge_hook_results(hook: str, results: Sequence[object], normalize_name: Callable[[str], str]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for result in reversed(results):  # the built-ins first
        if not isinstance(result, Mapping):
            raise ConfigurationError(f"pytest_modeleval_{hook} must return a dict, not {type(result).__name__}")
        for name, value in result.items():
            if merged.setdefault(normalize_name(str(name)), value) is not value:
                raise ConfigurationError(f"pytest_modeleval_{hook}: the name {name!r} is already registered")
    return merged
