"""BFCL's simulated services: one set for the model, one for the reference calls. A model's text is never executed."""

import ast
import contextlib
import copy
import decimal
import functools
import importlib
import inspect
import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import mpmath

_PACKAGE = "bfcl_eval.eval_checker.multi_turn_eval.func_source_code"


class _Services:
    def __init__(self, classes: Mapping[str, type], config: Mapping[str, Any]) -> None:
        self._instances = {name: service_class() for name, service_class in classes.items()}
        self._methods: dict[str, Any] = {}
        for name, instance in self._instances.items():
            if hasattr(instance, "_load_scenario"):
                instance._load_scenario(copy.deepcopy(config.get(name, {})), long_context=False)
            self._methods |= {
                key: method for key, method in inspect.getmembers(instance, inspect.ismethod) if key[0] != "_"
            }

    def call_method(self, name: str, positional_arguments: Sequence[Any], keyword_arguments: Mapping[str, Any]) -> str:
        try:
            if name not in self._methods:
                raise NameError(f"name {name!r} is not defined")
            result = self._methods[name](*positional_arguments, **keyword_arguments)
            if isinstance(result, dict):
                with contextlib.suppress(Exception):
                    return json.dumps(result)
            return str(result)
        except Exception as error:
            return f"Error during execution: {error}"

    def get_state(self) -> dict[tuple[str, str], Any]:
        return {
            (name, key): value
            for name, instance in self._instances.items()
            for key, value in vars(instance).items()
            if key[0] != "_"
        }


class _Attempt:
    def __init__(self, modules: Mapping[str, str], config: Mapping[str, Any]) -> None:
        # Reset global state: MathAPI sets the precision of both libraries, and a call may mutate module defaults.
        mpmath.mp.dps = 15
        decimal.setcontext(decimal.Context())
        classes = {name: getattr(_reload_service(module), name) for name, module in modules.items()}
        self.model, self.reference = _Services(classes, config), _Services(classes, config)
        self.results = Counter[str]()


_attempt: _Attempt


def _import_service(name: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.cache
def _compile_service(name: str) -> CodeType:
    path = Path(inspect.getfile(_import_service(name)))
    return compile(path.read_bytes(), path, "exec")


def _reload_service(name: str) -> ModuleType:
    """Like `importlib.reload`, which compiles the source for every attempt if Python writes no bytecode files."""
    module = _import_service(name)
    exec(_compile_service(name), vars(module))
    return module


def initialize() -> None:
    """Make the services in the directory $SIMULATORS importable."""
    sys.path.insert(0, os.environ["SIMULATORS"])


def begin_attempt(modules: Mapping[str, str], config: Mapping[str, Any]) -> None:
    """Create the services in `modules` (module names by class name), with the initial state `config`."""
    global _attempt
    _attempt = _Attempt(modules, config)


def run_calls(calls: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Run the model's `calls`, each a name and its arguments, and return their results."""
    results = [_attempt.model.call_method(name, (), arguments) for name, arguments in calls]
    _attempt.results.update(results)
    return results


def end_turn(reference: Sequence[str]) -> str | None:
    """Run the `reference` calls. Describe how the model's state or results differ from theirs, or return None."""
    expected = Counter(_attempt.reference.call_method(*parse_call(source)) for source in reference)
    model_state = _attempt.model.get_state()
    for key, value in _attempt.reference.get_state().items():
        if key not in model_state or model_state[key] != value:
            return f"{'.'.join(key)} differs from the reference's"
    return "a result of the reference calls is missing" if expected - _attempt.results else None


def parse_call(source: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the name, positional arguments and keyword arguments of `source`, a call with literal arguments."""
    call = ast.parse(source.strip(), mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError(f"{source} is not a call")
    keyword_arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return call.func.id, list(map(ast.literal_eval, call.args)), keyword_arguments


def find_invalid_scenario(
    scenarios: Sequence[tuple[Mapping[str, str], Mapping[str, Any], list[list[str]]]],
) -> tuple[int, str] | None:
    """Return the index and error of the first of `scenarios` whose state or reference calls are invalid."""
    for index, (modules, config, reference) in enumerate(scenarios):
        classes = {name: getattr(_import_service(module), name) for name, module in modules.items()}
        try:
            _Services(classes, config)
            for turn in reference:
                list(map(parse_call, turn))
        except Exception as error:
            return index, repr(error)
    return None
