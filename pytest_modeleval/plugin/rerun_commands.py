"""Build the commands that rerun a cell, update a baseline or resume a run, from this run's command line."""

import copy
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from pytest_modeleval.analysis.comparison import Comparison, make_unmeasured_comparison
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.pytest_command import find_portable_pytest_command
from pytest_modeleval.core.results import CellKey, Result
from pytest_modeleval.plugin.options import format_option, get_cli_options, get_ini_arguments, get_unset_arguments
from pytest_modeleval.storage.baseline import get_cell_path
from pytest_modeleval.storage.reader import detect_source_kind
from pytest_modeleval.storage.run_directory import Selection

#: Values of `--modeleval-NAME` by name, as on a command line. True is a flag, and False an option that is not set.
type OptionValues = Mapping[str, str | bool]

# pytest's options that filter tests, each with its attribute of `config.option`.
EXPRESSION_FILTERS = frozendict({"-m": "markexpr", "-k": "keyword"})
LIST_FILTERS = frozendict({"--deselect": "deselect", "--ignore": "ignore", "--ignore-glob": "ignore_glob"})


def get_selection(config: pytest.Config) -> Selection:
    """Return the test paths and filters of `config`. The paths are relative to the root directory."""
    paths = [rebase_test_path(path, config.invocation_params.dir, config.rootpath) for path in config.args]
    return Selection(paths=paths, filters=_get_filter_arguments(config))


def make_relative(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, or unchanged if it is on another Windows drive."""
    return os.path.relpath(path, directory) if path.drive == directory.drive else str(path)


def rebase_test_path(test_path: str, old_base: Path, new_base: Path) -> str:
    """Convert `test_path`, a path or a node id relative to `old_base`, to one relative to `new_base`."""
    file, separator, name = test_path.partition("::")
    return make_relative(old_base / file, new_base) + separator + name


def _get_filter_arguments(config: pytest.Config) -> list[str]:
    arguments = []
    for flag, attribute in EXPRESSION_FILTERS.items():
        if expression := config.getoption(attribute):
            arguments += [flag, expression]
    for flag, attribute in LIST_FILTERS.items():
        arguments += [f"{flag}={value}" for value in config.getoption(attribute) or ()]
    return arguments


class CommandBuilder:
    """Builds commands from the selection and this plugin's options. Other plugins' options may contain secrets."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._baseline = settings.baseline
        self._updates_baseline = settings.update_baseline
        self._options = get_cli_options(config, exclude=("output", "csv", "update-baseline", "resume"))
        # With several endpoints, a cell is rerun on the one that served it.
        has_endpoint_list = "endpoint" in self._options and len(settings.endpoints) > 1
        self._server_options: OptionValues = {"endpoint": str(settings.endpoint)} if has_endpoint_list else {}
        self._has_baseline_directory = self._baseline is not None and detect_source_kind(self._baseline) == "baseline"

    def add_rerun_commands(self, result: Result, node_id: str) -> Result:
        """If `result` fails the gate, return it with the commands that rerun and record the test `node_id`."""
        comparison = Comparison.from_result(result) or make_unmeasured_comparison(result)
        if self._baseline is None or not comparison.is_failure:
            return result
        tests = [self._rebase_test_path(node_id)]
        overrides = dict(self._server_options)
        if result.status == "skipped":
            overrides["model"] = result.model_tag  # the opt-in for its download
        if comparison.required_extent:
            overrides["samples"], overrides["repeats"] = map(str, comparison.required_extent)
        record_command = self.build_record_command(tests, overrides)
        if result.accuracy is None:
            rerun_command = record_command if self._updates_baseline else self._build_command(tests, overrides)
            return copy.replace(comparison, rerun_command=rerun_command).attach_to_result(result)
        check_command = None if self._updates_baseline else self._build_command(tests, self._server_options)
        return copy.replace(comparison, rerun_command=check_command, fix_command=record_command).attach_to_result(
            result
        )

    def build_record_command(self, tests: Sequence[str] = (), overrides: OptionValues = frozendict()) -> str:
        """Return the command that records `tests`, by default the selection, with `overrides` applied.

        A run directory or a CSV is never modified, so for such a baseline it records the selection in a new directory.
        """
        if self._has_baseline_directory:
            return self._build_command(tests or self._get_selection_arguments(), {**overrides, "update-baseline": True})
        new_baseline: OptionValues = {"baseline": "results/baseline", "update-baseline": True}
        return self._build_command(self._get_selection_arguments(), new_baseline)

    def build_remove_command(self, keys: Sequence[CellKey]) -> str:
        """Return the command that removes the cells `keys` from the baseline."""
        if not (self._baseline and self._has_baseline_directory):
            return self.build_record_command()
        return shlex.join(["rm", *(self._make_relative(get_cell_path(self._baseline, key)) for key in keys)])

    def build_resume_command(
        self, directory: Path, selection: Selection, overrides: OptionValues = frozendict()
    ) -> str:
        """Return the command that resumes the run of `selection` in `directory`, with `overrides` applied.

        It repeats every argument, so that its opt-ins also apply where the run's launch record is missing.
        """
        config = self._config
        # An implied path is omitted, because a path argument can change pytest's root directory.
        is_implied = not config.option.file_or_dir and selection.paths == get_selection(config).paths
        paths = () if is_implied else map(self._rebase_test_path, selection.paths)
        options = {
            **get_cli_options(config, exclude=("output",)),
            **overrides,
            "resume": self._make_relative(directory),
        }
        arguments = self._build_arguments([*paths, *selection.filters, *self._get_worker_arguments()], options)
        arguments += [*get_unset_arguments(config, name) for name, value in overrides.items() if not value]
        return shlex.join(arguments) + self._get_tx_hint() + self._get_cached_selection_hint()

    def build_new_run_command(self) -> str:
        """Return this run's command without --modeleval-resume."""
        arguments = [*self._get_selection_arguments(), *self._get_worker_arguments()]
        return self._build_command(arguments, get_cli_options(self._config, exclude=("resume",))) + self._get_tx_hint()

    def _get_worker_arguments(self) -> list[str]:
        worker_count = getattr(self._config.option, "numprocesses", None)
        return ["-n", str(worker_count)] if worker_count else []

    def _get_tx_hint(self) -> str:
        """--tx is not repeated, because it can contain environment variables with API keys."""
        has_remote_hosts = getattr(self._config.option, "tx", None) and not self._get_worker_arguments()
        return "\nAdd your --tx options to it." if has_remote_hosts else ""

    def _get_cached_selection_hint(self) -> str:
        """--lf and --sw select from pytest's cache, which has changed since, so no command selects the same cells."""
        flags = [flag for flag in ("--lf", "--sw") if self._config.getoption(flag, None)]
        return f"\nIf {flags[0]} deselected cells, repeat this run's command instead." if flags else ""

    def _rebase_test_path(self, test_path: str) -> str:
        return rebase_test_path(test_path, self._config.rootpath, self._config.invocation_params.dir)

    def _make_relative(self, path: Path) -> str:
        return make_relative(path, self._config.invocation_params.dir)

    def _get_selection_arguments(self) -> list[str]:
        return [*self._config.option.file_or_dir, *_get_filter_arguments(self._config)]

    def _build_command(self, selection: Sequence[str], overrides: OptionValues) -> str:
        return shlex.join(self._build_arguments(selection, overrides))

    def _build_arguments(self, selection: Sequence[str], overrides: OptionValues) -> list[str]:
        options = {**self._options, **overrides}
        return [
            *find_portable_pytest_command(self._config.invocation_params.dir),
            *selection,
            *get_ini_arguments(self._config),
            *(format_option(name, value) for name, value in options.items() if value is not False),
        ]
