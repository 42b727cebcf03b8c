"""Helpers for the tests of the gate."""

from project import DISABLED_PLUGIN_ARGUMENTS

SAMPLE_IDS = [f"s{index}" for index in range(10)]


def record_calibration(project, server, correct_ids=SAMPLE_IDS, sample_ids=SAMPLE_IDS, arguments=()):
    """Record a baseline of `sample_ids` in which `correct_ids` are answered correctly, then clear the request log."""
    project.write_calibration(*sample_ids)
    server.set_correct_samples(*correct_ids)
    project.record_baseline(*arguments)
    server.requests.clear()


def run_pytest(project, arguments):
    """Run pytest in `project` with `arguments` and no test path of its own, as for a command that a run printed."""
    return project.pytester.runpytest_inprocess(*arguments, *DISABLED_PLUGIN_ARGUMENTS)
