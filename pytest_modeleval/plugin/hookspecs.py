"""Hooks for conftest.py and other plugins; docs/python.md describes them. The built-ins also use them."""

from collections.abc import Mapping


def pytest_modeleval_tasks() -> Mapping[str, object] | None:
    """Return tasks by name, each a dict with a task.yaml's keys. `prompt` and `scorer` may be functions."""


def pytest_modeleval_scorers() -> Mapping[str, object] | None:
    """Return scorers by name, each a function of `reply`, `label` and any field of the sample."""


def pytest_modeleval_backends() -> Mapping[str, object] | None:
    """Return backends by name, each a function of `prompt` or `messages` that returns or yields the reply."""
