"""The worker count of `-n auto`.

xdist needs the count before collection, so a pytest subprocess collects the tests, with this module as a plugin.
"""

import os
import subprocess
import sys

import pytest

from pytest_modeleval.plugin.options import AUTO_WORKERS_VARIABLE, COLLECTION_PLUGIN, read_settings

# Distinct from pytest's own exit statuses.
_HAS_CELLS_EXIT_STATUS = 64


def count_workers(config: pytest.Config) -> int | None:
    """Return the number of devices, or None if no selected test has a cell or a model."""
    command = [sys.executable, "-m", "pytest", "-p", __name__, "--collect-only", *config.invocation_params.args]
    process = subprocess.run(
        list(map(str, command)),
        cwd=config.invocation_params.dir,
        env=os.environ | {AUTO_WORKERS_VARIABLE: "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if process.returncode != _HAS_CELLS_EXIT_STATUS:
        return None
    from pytest_modeleval.plugin.worker_assignment import count_devices

    return count_devices(read_settings(config))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """In the subprocess, exit with a distinct status if a selected test has a cell or a model."""
    if session.config.pluginmanager.has_plugin(COLLECTION_PLUGIN):
        from pytest_modeleval.plugin.collection import get_test_parameter

        if any(map(get_test_parameter, session.items)):
            pytest.exit("there are cells", _HAS_CELLS_EXIT_STATUS)
