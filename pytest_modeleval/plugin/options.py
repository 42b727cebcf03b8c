"""The `--modeleval-NAME` options and their ini keys. Every pytest run loads this module, so its imports are lazy."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pytest
lazy from pydantic import ValidationError

from pytest_modeleval.config.options import COMMAND_LINE_ONLY, OPTIONS
lazy from pytest_modeleval.config.settings import Settings
lazy from pytest_modeleval.core.errors import ConfigurationError, make_option_error
lazy from pytest_modeleval.plugin.worker_assignment import WorkerAssignment
lazy from pytest_modeleval.tasks.dataset import get_packaged_datasets_directory

AUTO_WORKERS_VARIABLE = "PYTEST_XDIST_AUTO_NUM_WORKERS"
COLLECTION_PLUGIN = "modeleval-collection"
RECORDER_PLUGIN = "modeleval-recorder"

# The keys of the values that the xdist controller sends to each worker.
RUN_ID_INPUT = "modeleval_run_id"
VERSION_INPUT = "modeleval_version"
ASSIGNMENT_INPUT = "modeleval_assignment"
FINISHED_ROWS_INPUT = "modeleval_finished_rows"
WITHHELD_OPT_INS_INPUT = "modeleval_withheld_opt_ins"

# A config.toml defines what runs and where, so these ini keys of the project do not apply to it.
_INI_KEYS_IGNORED_WITH_QA_CONFIG = ("backend", "endpoint", "managed", "tasks", "languages", "samples", "baseline")
_RUN_ID = pytest.StashKey[str]()


def get_option_key(name: str) -> str:
    """Return the ini key of --modeleval-`name`, which is also its attribute of `config.option`."""
    return f"modeleval_{name.replace('-', '_')}"


def format_option(name: str, value: str | bool) -> str:
    """Return the argument that sets --modeleval-`name` to `value`, which is True for a flag."""
    return f"--modeleval-{name}" if value is True else f"--modeleval-{name}={value}"


def add_options(parser: pytest.Parser) -> None:
    """Add the options and ini keys to `parser`."""
    group = parser.getgroup("modeleval", "measuring language models")
    for name, metavar, help_text in OPTIONS:
        if metavar:
            group.addoption(f"--modeleval-{name}", metavar=metavar, help=help_text)
        else:
            group.addoption(f"--modeleval-{name}", action="store_true", default=None, help=help_text)
        if name in COMMAND_LINE_ONLY:
            continue
        if metavar:
            parser.addini(get_option_key(name), help_text, default=None)
        else:
            parser.addini(get_option_key(name), help_text, type="bool", default=None)


def _get_option_value(config: pytest.Config, name: str, metavar: str | None) -> object:
    """Return the value from the command line, else from the ini file, else None.

    A relative path starts at the invocation directory or at the directory of the ini file, respectively.
    """
    value = config.getoption(get_option_key(name))
    base_directory = config.invocation_params.dir
    ignores_ini = name in _INI_KEYS_IGNORED_WITH_QA_CONFIG and config.getoption(get_option_key("qa-config"))
    if value is None and name not in COMMAND_LINE_ONLY and not ignores_ini:
        value = config.getini(get_option_key(name))
        if config.inipath:
            base_directory = config.inipath.parent
    if value in (None, ""):
        return None
    return base_directory / Path(value).expanduser() if metavar == "PATH" else value


def get_unset_arguments(config: pytest.Config, name: str) -> list[str]:
    """Return the arguments that cancel the ini file's value of the option `name`, if it has one."""
    key = get_option_key(name)
    value = name not in COMMAND_LINE_ONLY and config.getini(key)
    if not value:
        return []
    return [f"--override-ini={key}=false" if value is True else f"--override-ini={key}="]


def get_cli_options(config: pytest.Config, exclude: Collection[str] = ()) -> dict[str, str | bool]:
    """Return the unparsed values of the options on the command line by name, without those in `exclude`."""
    values = {name: config.getoption(get_option_key(name)) for name, _, _ in OPTIONS if name not in exclude}
    return {name: value for name, value in values.items() if value is not None}


def get_ini_arguments(config: pytest.Config) -> list[str]:
    """Return the arguments that change the plugin's ini values: --config-file, --rootdir and --override-ini."""
    option = config.option
    paths = {"--config-file": option.inifilename, "--rootdir": option.rootdir}
    overrides = [override for override in option.override_ini or () if override.startswith("modeleval_")]
    return [
        *(f"{flag}={path}" for flag, path in paths.items() if path),
        *(f"--override-ini={override}" for override in overrides),
    ]


def is_ini_overridden(config: pytest.Config, name: str) -> bool:
    """Return whether --override-ini sets the ini key of the option `name`."""
    return any(override.startswith(f"{get_option_key(name)}=") for override in config.option.override_ini or ())


def get_path_option(config: pytest.Config, name: str) -> Path | None:
    """Return the absolute, normalized value of the path option `name`, or None if it is not set."""
    path = _get_option_value(config, name, "PATH")
    return Path(os.path.normpath(path)) if isinstance(path, Path) else None


def _get_candidates_path(config: pytest.Config) -> Path:
    return get_path_option(config, "candidates") or config.rootpath / "candidates.yaml"


def is_gate_requested(config: pytest.Config) -> bool:
    """Whether an argument sets the baseline: on the command line, in PYTEST_ADDOPTS, `addopts` or an @file, or by -o.

    The ini key alone does not count, because it also applies to a project's runs that request no cell.
    """
    is_argument = config.getoption(get_option_key("baseline")) or is_ini_overridden(config, "baseline")
    return bool(is_argument and get_path_option(config, "baseline"))


def runs_no_tests(config: pytest.Config) -> bool:
    """Return whether an option makes pytest print information instead of running tests."""
    names = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test", "cacheshow", get_option_key("plan"))
    return any(config.getoption(name, None) for name in names)


def may_have_cells(config: pytest.Config) -> bool:
    """Return whether the run names or has candidates. This works before collection, and on the xdist controller."""
    names_candidates = any(config.getoption(get_option_key(name)) for name in ("qa-config", "model", "candidates"))
    return names_candidates or _get_candidates_path(config).exists()


def is_worker(config: pytest.Config) -> bool:
    """Return whether this process is an xdist worker."""
    return hasattr(config, "workerinput")


def get_worker_input(config: pytest.Config, key: str) -> Any:
    """Return the value that the xdist controller sent under `key`, or None outside a worker."""
    return getattr(config, "workerinput", {}).get(key)


def get_run_id(config: pytest.Config) -> str:
    """Return the id of the resumed run or the controller's run, or else an id that the first call generates."""
    return config.stash.setdefault(_RUN_ID, get_worker_input(config, RUN_ID_INPUT) or os.urandom(16).hex())


def set_run_id(config: pytest.Config, run_id: str) -> None:
    """Continue the run with the id `run_id`."""
    config.stash[_RUN_ID] = run_id


def parse_settings(config: pytest.Config) -> Settings:
    """Validate each option on its own. `read_settings` also validates their combination."""
    datasets_directory = config.rootpath / "datasets"
    values: dict[str, object] = {
        "candidates": _get_candidates_path(config),
        "datasets": datasets_directory if datasets_directory.is_dir() else get_packaged_datasets_directory(),
        "run_id": get_run_id(config),
    }
    for name, metavar, _ in OPTIONS:
        try:
            value = _get_option_value(config, name, metavar)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(str(error)) from None
        if value is not None:
            values[name.replace("-", "_")] = value
    # One of these on the command line cancels the other one in the ini file.
    for name, opposite in (("managed", "endpoint"), ("endpoint", "managed")):
        if config.getoption(get_option_key(name)) and not config.getoption(get_option_key(opposite)):
            values.pop(opposite, None)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise make_option_error(error, "--modeleval-") from None


def read_settings(config: pytest.Config) -> Settings:
    """Return the settings of this process. Raise `ConfigurationError` for invalid or incompatible options."""
    settings = parse_settings(config)
    if settings.managed and settings.endpoint:
        raise ConfigurationError("--modeleval-managed starts a managed server; remove it or --modeleval-endpoint")
    if settings.update_baseline and not settings.baseline:
        raise ConfigurationError(
            "--modeleval-update-baseline needs a directory: add --modeleval-baseline=results/baseline"
        )
    if settings.resume and settings.output:
        raise ConfigurationError("--modeleval-resume writes into the directory it names; remove --modeleval-output")
    if settings.resume and settings.plan:
        raise ConfigurationError("--modeleval-plan lists a complete run; remove it or --modeleval-resume")
    if settings.writes_to_baseline:
        raise ConfigurationError(
            f"--modeleval-baseline={settings.baseline} is also this run's output, so it would follow every drift; "
            "change --modeleval-csv or --modeleval-output"
        )
    if get_path_option(config, "candidates") and not settings.candidates.exists():
        raise ConfigurationError(f"--modeleval-candidates: there is no file {settings.candidates}")
    assignment = get_worker_input(config, ASSIGNMENT_INPUT)
    return WorkerAssignment(*assignment).apply_to_settings(settings) if assignment else settings
