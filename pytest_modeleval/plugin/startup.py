"""Start a run once collection has finished: check it, then register the execution plugin and the recorder."""

import pytest

from pytest_modeleval.core.errors import ModelevalError
from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.engine.gate import BaselineNotFoundError
from pytest_modeleval.plugin.collection import Collection, get_test_parameter
from pytest_modeleval.plugin.execution import Execution
from pytest_modeleval.plugin.options import is_worker, runs_no_tests
from pytest_modeleval.plugin.recorder import start_recording
from pytest_modeleval.plugin.rerun_commands import CommandBuilder
from pytest_modeleval.plugin.startup_checks import run_startup_checks


def start_run(session: pytest.Session, collection: Collection) -> None:
    """Sort the tests of `session`, and prepare to run their cells. A failed check becomes a collection error."""
    config = session.config
    collection.sort_items(session.items)
    if config.option.collectonly or not any(map(get_test_parameter, session.items)):
        return
    collection.select_cells(session.items)
    try:
        run_startup_checks(config, collection)
        Execution.start(config, collection)
    except ModelevalError as error:
        message = str(error)
        if isinstance(error, BaselineNotFoundError):
            message += f". Record one with:\n{CommandBuilder(config, collection.settings).build_record_command()}"
        report = pytest.CollectReport("modeleval", "failed", escape_control_characters(message), [])
        config.hook.pytest_collectreport(report=report)
        session.items.clear()
        return
    if is_worker(config):
        collection.sort_items_by_cost(session.items)
        return
    will_run = not session.testsfailed or config.option.continue_on_collection_errors
    if collection.measured_cells and will_run and not runs_no_tests(config):
        start_recording(session, [item.nodeid for item in session.items])
