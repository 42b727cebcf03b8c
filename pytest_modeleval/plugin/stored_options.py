"""The `options` of a run.json as command-line values, and which of them a resumed run may change."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_modeleval.config.options import CRITERIA, OPTIONS
from pytest_modeleval.config.settings import Settings

#: Their files are compared by content, so that a project can move.
PROJECT_PATH_OPTIONS = frozenset({"candidates", "datasets"})
_CHANGEABLE_OPTIONS = PROJECT_PATH_OPTIONS | {name for name, _, _ in CRITERIA} | {"timeout", "offline", "slots"}
_GATE_OPTIONS = frozenset({"gate", "tolerance"})
# These say where a run writes, and not what it does.
_DIRECTORY_OPTIONS = ("output", "resume")


def format_stored_options(options: Mapping[str, Any]) -> dict[str, str | bool]:
    """Convert `options` of a run.json to command-line values by option name. False means not set.

    A missing option has its default value, as it had in a release that did not know the option.
    """
    defaults = Settings(candidates=Path(), datasets=Path()).model_dump(mode="json", exclude=set(PROJECT_PATH_OPTIONS))
    values = {**defaults, **options, "endpoint": options.get("endpoints") or options.get("endpoint")}
    return {
        name: _format_value(values.get(name.replace("-", "_")), metavar)
        for name, metavar, _ in OPTIONS
        if name not in _DIRECTORY_OPTIONS
    }


def format_settings(settings: Settings) -> dict[str, str | bool]:
    """Return `settings` in the form of `format_stored_options`."""
    return format_stored_options(settings.model_dump(mode="json"))


def get_changeable_options(stored_options: Mapping[str, str | bool]) -> frozenset[str]:
    """Return the names of the options that may differ from `stored_options` when the run is resumed."""
    # With a baseline, a finished row contains the verdict of the gate.
    return _CHANGEABLE_OPTIONS - _GATE_OPTIONS if stored_options["baseline"] else _CHANGEABLE_OPTIONS


def _format_value(value: object, metavar: str | None) -> str | bool:
    if metavar is None:
        return bool(value)
    match value:
        case None:
            return False
        case str() if metavar == "PATH":
            return os.path.normpath(value)
        case list():
            return ",".join(map(str, value)) or False
        case dict():
            return ",".join(f"{name}={number}" if name else str(number) for name, number in value.items()) or False
    return str(value)
