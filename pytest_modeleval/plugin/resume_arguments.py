"""Restore the arguments of a stored run, so that --modeleval-resume=DIR needs no others.

A run directory can come from another person, so run.json alone grants nothing. Each new run leaves a launch record
in the user's cache directory, named by a hash of its id and arguments. A run.json with such a record is verified, and
all its arguments are restored, with their opt-ins. From an unverified run.json, no argument counts as an opt-in, and
an argument that could run foreign code, write a file or contact another host is not restored.

Errors are ignored here. `ResumeState` reports them, and rejects every argument that still differs.
"""

import argparse
import contextlib
import copy
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_modeleval.config.options import OPTIONS
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ModelevalError
from pytest_modeleval.core.files import get_cache_directory, read_text, write_file_atomically
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.urls import is_loopback
from pytest_modeleval.plugin.options import (
    WITHHELD_OPT_INS_INPUT,
    format_option,
    get_cli_options,
    get_option_key,
    get_worker_input,
    is_ini_overridden,
    parse_settings,
)
from pytest_modeleval.plugin.rerun_commands import (
    EXPRESSION_FILTERS,
    LIST_FILTERS,
    OptionValues,
    make_relative,
    rebase_test_path,
)
from pytest_modeleval.plugin.stored_options import (
    PROJECT_PATH_OPTIONS,
    format_settings,
    format_stored_options,
    get_changeable_options,
)
from pytest_modeleval.storage.run_directory import Selection, read_run

_METAVARS = frozendict({name: metavar for name, metavar, _ in OPTIONS})
# Options, and attributes of `config.option`, that can permit a download or a cloud service.
_OPT_IN_NAMES = ("model", "judge", "endpoint", "tasks", "markexpr", "keyword", "file_or_dir")
# These write outside the run directory, or download without a separate opt-in.
_VERIFIED_ONLY_OPTIONS = ("csv", "update-baseline", "qa-config", "embed-model")
_IGNORED_ERRORS = (ModelevalError, OSError, ValueError)


@dataclass
class RestoredArguments:
    """What has been added to the command line of a resumed run."""

    arguments: list[str] = field(default_factory=list)
    #: The names, out of `_OPT_IN_NAMES`, of restored arguments that select tests but permit nothing.
    withheld_opt_ins: list[str] = field(default_factory=list)
    is_verified: bool = False


_RESTORED_ARGUMENTS = pytest.StashKey[RestoredArguments]()
#: The parsed command line without `addopts`. Restored arguments override `addopts`, but never these.
_EXPLICIT_ARGUMENTS = pytest.StashKey[argparse.Namespace]()


def save_launch_record(config: pytest.Config, settings: Settings, selection: Selection) -> None:
    """Record that this user starts the run, and which options are on its command line."""
    with contextlib.suppress(ModelevalError, OSError):  # without the record, the run resumes as an unverified one
        path = _get_launch_record_path(settings.run_id, format_settings(settings), selection)
        write_file_atomically(path, "".join(f"{name}\n" for name in get_cli_options(config)))


def get_restored_arguments(config: pytest.Config) -> RestoredArguments:
    """Return what has been restored in this process so far."""
    return config.stash.setdefault(_RESTORED_ARGUMENTS, RestoredArguments())


def get_withheld_opt_ins(config: pytest.Config) -> Collection[str]:
    """Return `RestoredArguments.withheld_opt_ins`, also on an xdist worker."""
    return get_worker_input(config, WITHHELD_OPT_INS_INPUT) or get_restored_arguments(config).withheld_opt_ins


def restore_test_paths(config: pytest.Config, parser: pytest.Parser, args: list[str], directory: str) -> None:
    """If `args` has no test path, add those of the run in `directory`. `config` is not fully parsed yet."""
    config.stash[_EXPLICIT_ARGUMENTS] = parser.parse_known_args(config.invocation_params.args)
    if config.known_args_namespace.file_or_dir:
        return
    with contextlib.suppress(*_IGNORED_ERRORS):
        run = _StoredRun(config, config.invocation_params.dir / Path(directory).expanduser())
        paths = run.restore_test_paths()
        args[:0] = paths
        config.known_args_namespace.file_or_dir = paths


def restore_options(config: pytest.Config, directory: Path) -> None:
    """Set each filter and option of the run in `directory` that the command line does not set."""
    with contextlib.suppress(*_IGNORED_ERRORS):
        run = _StoredRun(config, directory)
        run.restore_filters()
        run.restore_options()
    # xdist workers parse these arguments again, and may have no access to `directory`.
    arguments = (*get_restored_arguments(config).arguments, *config.invocation_params.args)
    config.invocation_params = copy.replace(config.invocation_params, args=arguments)


def _get_launch_record_path(run_id: str, options: OptionValues, selection: Selection) -> Path:
    return get_cache_directory("runs") / f"{compute_hash([run_id, options, selection.paths, selection.filters])}.launch"


class _StoredRun:
    """Applies the arguments in the run.json of `directory` to `config`."""

    def __init__(self, config: pytest.Config, directory: Path) -> None:
        run = read_run(directory)
        if not (run.run_id and run.inputs):
            raise ValueError("the run is not resumable")
        self._config = config
        self._directory = directory.resolve()
        self._selection = run.inputs.selection
        self._options = format_stored_options(run.options)
        self._explicit_arguments = config.stash.get(_EXPLICIT_ARGUMENTS, config.option)
        self._restored = get_restored_arguments(config)
        #: The names of the options on the original command line, if the run is verified.
        self._original_cli_options: Sequence[str] = ()
        with contextlib.suppress(ModelevalError, OSError):
            record_path = _get_launch_record_path(run.run_id, self._options, self._selection)
            self._original_cli_options = read_text(record_path).split()
            self._restored.is_verified = True

    def restore_test_paths(self) -> list[str]:
        """Return the test paths to add, relative to the invocation directory."""
        root, invocation_directory = self._config.rootpath, self._config.invocation_params.dir
        stored_paths = self._selection.paths
        files = [root / path.partition("::")[0] for path in stored_paths]
        if self._are_paths_implied(files):  # as arguments, they could change the root directory of xdist workers
            return []
        if not (self._restored.is_verified or all(map(self._is_project_path, files))):
            return []
        paths = [rebase_test_path(path, root, invocation_directory) for path in stored_paths]
        paths = [f"./{path}" if path.startswith(("-", "@")) else path for path in paths]
        self._restored.arguments += paths
        if not self._restored.is_verified and any("[" in path for path in paths):
            self._restored.withheld_opt_ins.append("file_or_dir")
        return paths

    def restore_filters(self) -> None:
        """Set -m, -k, --deselect, --ignore and --ignore-glob."""
        filters = self._parse_filters()
        for flag, attribute in (EXPRESSION_FILTERS | LIST_FILTERS).items():
            current = getattr(self._config.option, attribute)
            if flag not in filters or filters[flag] == current or getattr(self._explicit_arguments, attribute, None):
                continue
            values = [filters[flag]] if flag in EXPRESSION_FILTERS else filters[flag]
            if flag in LIST_FILTERS:  # a worker gets the current values from `addopts`
                values = [value for value in values if value not in (current or ())]
            setattr(self._config.option, attribute, filters[flag])
            self._restored.arguments += [f"{flag}={value}" for value in values]
            if attribute in _OPT_IN_NAMES and not self._restored.is_verified:
                self._restored.withheld_opt_ins.append(attribute)

    def restore_options(self) -> None:
        """Set the `--modeleval-NAME` options."""
        # qa-config comes first, because it determines which ini keys apply.
        for name in sorted(self._options, key=lambda name: name != "qa-config"):
            if not self._needs_restoring(name) or not (self._restored.is_verified or self._is_safe_option(name)):
                continue
            value = self._options[name] or ""  # an empty value cancels the ini key
            if value and _METAVARS[name] == "PATH" and Path(str(value)).is_relative_to(self._config.rootpath):
                value = make_relative(Path(str(value)), self._config.invocation_params.dir)
            setattr(self._config.option, get_option_key(name), value)
            self._restored.arguments.append(format_option(name, value))
            # An ini key was no opt-in in the original run either.
            if name in _OPT_IN_NAMES and name not in self._original_cli_options:
                self._restored.withheld_opt_ins.append(name)

    def _parse_filters(self) -> dict[str, Any]:
        """Return the stored filters by flag: a string for an expression, else a list."""
        filters: dict[str, Any] = {}
        arguments = iter(self._selection.filters)
        for argument in arguments:
            flag, _, value = argument.partition("=")
            if argument in EXPRESSION_FILTERS:
                filters[argument] = next(arguments, "")
            elif flag in LIST_FILTERS:
                filters.setdefault(flag, []).append(value)
        return filters

    def _needs_restoring(self, name: str) -> bool:
        is_explicit = getattr(self._explicit_arguments, get_option_key(name), None) is not None
        if is_explicit or is_ini_overridden(self._config, name):
            return False
        stored = self._options[name]
        current = format_settings(parse_settings(self._config))[name]
        is_changeable = name in get_changeable_options(self._options)
        if stored is False:  # no argument cancels a flag
            return isinstance(current, str) and not is_changeable
        was_on_cli = name in self._original_cli_options
        if name in PROJECT_PATH_OPTIONS:  # a default path is outdated if the project has moved
            path = Path(str(stored))
            return path.exists() and (was_on_cli or (stored != current and path.is_relative_to(self._config.rootpath)))
        if is_changeable and current != format_stored_options({})[name]:  # the user may have changed the ini key
            return was_on_cli
        return was_on_cli or stored != current

    def _is_safe_option(self, name: str) -> bool:
        """Return whether the option `name` may be restored from an unverified run.json."""
        value = self._options[name]
        if value is False or name in _VERIFIED_ONLY_OPTIONS:
            return False
        if name in ("endpoint", "embed-endpoint"):
            return all(map(is_loopback, str(value).replace(",", " ").split()))
        return _METAVARS[name] != "PATH" or self._is_project_path(Path(str(value)))

    def _is_project_path(self, path: Path) -> bool:
        """Return whether `path` is in the project, and includes no file of the run directory."""
        path = path.resolve()
        overlaps_run = path.is_relative_to(self._directory) or self._directory.is_relative_to(path)
        return path.is_relative_to(self._config.rootpath.resolve()) and not overlaps_run

    def _are_paths_implied(self, paths: Sequence[Path]) -> bool:
        """Return whether pytest, or --modeleval-qa-config, selects `paths` if the command line has no test path."""
        config = self._config
        implied_paths: list[Any] = [config.invocation_params.dir]
        if self._options["qa-config"]:
            implied_paths = [self._options["qa-config"]]
        elif config.invocation_params.dir == config.rootpath and config.getini("testpaths"):
            implied_paths = [config.rootpath / path for path in config.getini("testpaths")]
        return list(map(os.path.normpath, paths)) == list(map(os.path.normpath, implied_paths))
