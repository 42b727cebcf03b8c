"""The pytest entry point. Every pytest run loads it, so the rest is imported only when a run needs it.

The imports are inside the functions, because pytest reads every global of a plugin, which resolves a lazy import.
"""

import os
from collections.abc import Generator, Mapping

import pytest

from pytest_modeleval.plugin import fixtures, hookspecs, options

_MARKERS = (
    "cell(model, task, mode, language): one model on one task mode in one language",
    "local: a candidate that runs on your own machines",
    "cloud: a candidate that sends data to a cloud service; it runs only if the command line selects it",
    *(f"{tier}: a candidate of this tier" for tier in ("tier1", "tier2", "tier3", "smoke")),
)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    """Declare the `pytest_modeleval_*` hooks."""
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    """Declare the options and their ini keys."""
    options.add_options(parser)


def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Restore the test paths of a resumed run before pytest loads their conftest.py files."""
    if directory := early_config.known_args_namespace.modeleval_resume:
        from pytest_modeleval.plugin.resume_arguments import restore_test_paths

        restore_test_paths(early_config, parser, args, directory)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Restore the options of a resumed run and validate --tx, before xdist reads the options."""
    if options.is_worker(config):
        return (yield)
    if directory := options.get_path_option(config, "resume"):
        from pytest_modeleval.plugin.resume_arguments import restore_options

        restore_options(config, directory)
    # xdist ignores --tx without --dist or with -n, which would measure this machine instead of the remote hosts.
    if getattr(config.option, "tx", None) and options.may_have_cells(config):
        if config.option.numprocesses is not None:
            raise pytest.UsageError("-n starts only local workers; remove it, and use --tx 'N*ssh=...' for N workers")
        if config.option.dist == "no":
            config.option.dist = "load"
    return (yield)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Start one worker per GPU or endpoint if the run has cells."""
    if options.AUTO_WORKERS_VARIABLE in os.environ:
        return None
    if options.runs_no_tests(config) or not options.may_have_cells(config):
        return None
    from pytest_modeleval.plugin.xdist.auto_workers import count_workers

    return count_workers(config)


def pytest_configure(config: pytest.Config) -> None:
    """Register the markers, the fixtures and the plugins that the options enable."""
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    config.pluginmanager.register(fixtures, "modeleval-fixtures")
    if config.getoption("modeleval_plan"):
        from pytest_modeleval.plugin.dry_run import DryRunPlugin

        config.option.dist = "no"  # prevents xdist from starting workers
        config.pluginmanager.register(DryRunPlugin(), "modeleval-plan")
    if qa_config_path := options.get_path_option(config, "qa-config"):
        from pytest_modeleval.plugin.qa_config import QaConfigPlugin

        config.pluginmanager.register(QaConfigPlugin(config, qa_config_path), "modeleval-qa")
    if options.is_worker(config):
        return
    if (directory := options.get_path_option(config, "resume")) and not options.runs_no_tests(config):
        from pytest_modeleval.plugin.resume import ResumeState

        ResumeState.start(config, directory)
    if getattr(config.option, "dist", "no") != "no" and options.may_have_cells(config):
        from pytest_modeleval.plugin.xdist.controller import Controller

        config.pluginmanager.register(Controller(), "modeleval-xdist")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize a test that requests `cell`, `result` or `model`."""
    if requested_fixtures := fixtures.find_requested_fixtures(metafunc):
        from pytest_modeleval.plugin.collection import Collection

        Collection.get_or_create(metafunc.config).parametrize(metafunc, fixtures.PARAMETER_FIXTURE, requested_fixtures)


# Runs after every plugin that shuffles tests, and before an xdist worker sends its node ids.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Start the run if a test was parametrized."""
    if collection := session.config.pluginmanager.get_plugin(options.COLLECTION_PLUGIN):
        from pytest_modeleval.plugin.startup import start_run

        start_run(session, collection)


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Fail an explicitly requested gate that compared no cell, as when its test module is skipped or not found."""
    config = session.config
    if not options.is_gate_requested(config) or options.runs_no_tests(config) or options.is_worker(config):
        return
    recorder = config.pluginmanager.get_plugin(options.RECORDER_PLUGIN)
    if session.exitstatus == pytest.ExitCode.OK and not (recorder and recorder.has_rows):
        from pytest_modeleval.core.formatting import escape_control_characters

        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        option = escape_control_characters(f"--modeleval-baseline={options.get_path_option(config, 'baseline')}")
        message = f"\n{option} is set, but no cell was compared; check the test paths, -k and -m"
        config.get_terminal_writer().line(message, red=True)


def pytest_modeleval_tasks() -> Mapping[str, object]:
    """Provide the built-in tasks."""
    from pytest_modeleval.registry import get_builtin_tasks

    return get_builtin_tasks()


def pytest_modeleval_scorers() -> Mapping[str, object]:
    """Provide the built-in scorers."""
    from pytest_modeleval.registry import get_builtin_scorers

    return get_builtin_scorers()


def pytest_modeleval_backends() -> Mapping[str, object]:
    """Provide the built-in backends."""
    from pytest_modeleval.registry import get_builtin_backends

    return get_builtin_backends()
