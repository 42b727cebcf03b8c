"""The command that a successful smoke run suggests."""

import shlex
from collections.abc import Sequence

import pytest

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ModelevalError
from pytest_modeleval.core.pytest_command import find_pytest_command
from pytest_modeleval.plugin.options import format_option, get_cli_options, get_ini_arguments
from pytest_modeleval.plugin.project_source import load_project
from pytest_modeleval.report.sections.smoke import SMOKE_TIER

_EXAMPLE_ARGUMENTS = ["--modeleval-model=gemma3:1b-it-q4_K_M", "--modeleval-backend=ollama"]
# The options that the suggested command repeats. The others applied to the smoke run only.
_FILE_OPTIONS = ("candidates", "datasets")
_SERVER_OPTIONS = ("backend", "endpoint", "managed")


def describe_next_step(config: pytest.Config, settings: Settings) -> list[str]:
    """Return a label and a command that plans a real run, which can download many GB and take hours."""
    try:
        selection = _select_candidates(load_project(config, settings).listed_candidates)
    except ModelevalError:  # a project file was edited during the run; the next run reports the error
        return []
    options = get_cli_options(config)
    repeated_names = _FILE_OPTIONS + _SERVER_OPTIONS if selection else _FILE_OPTIONS
    command = [
        *find_pytest_command(config.invocation_params.dir),
        *dict.fromkeys(path.partition("[")[0] for path in config.option.file_or_dir),  # without a cell's id
        *(selection or _EXAMPLE_ARGUMENTS),
        *get_ini_arguments(config),
        *(format_option(name, options[name]) for name in repeated_names if name in options),
        "--modeleval-plan",
    ]
    return [
        "Next, list what a real run downloads and measures; remove --modeleval-plan to start it:",
        f"  {shlex.join(command)}",
    ]


def _select_candidates(candidates: Sequence[Candidate]) -> list[str]:
    """Return the arguments that select the first tier of local models, or else the first such model, if any."""
    local_candidates = [
        candidate for candidate in candidates if candidate.tier != SMOKE_TIER and not candidate.is_cloud
    ]
    for candidate in local_candidates:
        if candidate.download_marker:
            return ["-m", candidate.download_marker]
    return [f"--modeleval-model={candidate.name}" for candidate in local_candidates[:1]]
