"""The pytest-benchmark adapter. It replays the measured latencies on a simulated clock, to be saved and compared."""

from collections.abc import Callable, Generator

import pytest

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.results import Result
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.storage.run_directory import RunLevelFailure

_STORAGE_OPTIONS = ("save", "autosave", "json", "compare", "compare_fail")


class _SimulatedClock:
    def __init__(self) -> None:
        self.seconds = 0.0

    def get_time(self) -> float:
        return self.seconds


_CLOCK = pytest.StashKey[_SimulatedClock]()


def _list_set_options(config: pytest.Config, *names: str) -> list[str]:
    return [f"--benchmark-{name.replace('_', '-')}" for name in names if config.getoption(f"benchmark_{name}", None)]


def is_requested(config: pytest.Config) -> bool:
    """Return whether an option of pytest-benchmark needs the latencies."""
    needs_latencies = _list_set_options(config, *_STORAGE_OPTIONS, "only", "histogram", "enable")
    return bool(needs_latencies) and not _list_set_options(config, "skip")


def require_timings(config: pytest.Config, settings: Settings) -> None:
    """Raise `pytest.UsageError` if pytest-benchmark would store no timings, and so would pass any regression."""
    is_disabled = _list_set_options(config, "disable", "skip") and not _list_set_options(config, "enable")
    for option in _list_set_options(config, *_STORAGE_OPTIONS):
        if config.getoption("dist", "no") != "no":
            raise pytest.UsageError(f"{option} has no effect under xdist; remove -n and --dist")
        if is_disabled and option == "--benchmark-compare-fail":
            raise pytest.UsageError(f"{option} has no effect with --benchmark-disable or --benchmark-skip")
        if not settings.latency_samples:
            raise pytest.UsageError(f"{option} needs timed requests; set --modeleval-latency-samples above 0")


def list_regressions(config: pytest.Config) -> list[RunLevelFailure]:
    """Return pytest-benchmark's regressions. It raises them too late for the reports, which must show them."""
    regressions = getattr(config.pluginmanager.get_plugin("pytest-benchmark"), "performance_regressions", ())
    return [RunLevelFailure(text=f"Latency regressed in {name}: {message}") for name, message in regressions]


class LatencyReplayPlugin:
    """Marks each test for which `get_measured_cell` returns a cell as a benchmark with a simulated clock."""

    def __init__(self, get_measured_cell: Callable[[pytest.Item], Cell | None]) -> None:
        self._get_measured_cell = get_measured_cell

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """List the `benchmark` fixture only while --benchmark-only looks for it: an untimed cell must not get it."""
        original_fixture_names = {}
        for item in items:
            cell = self._get_measured_cell(item)
            if cell and isinstance(item, pytest.Function) and "benchmark" not in item.fixturenames:
                clock = item.stash[_CLOCK] = _SimulatedClock()
                item.add_marker(pytest.mark.benchmark(timer=clock.get_time, group=" ".join(cell.dataset.key)))
                original_fixture_names[item] = item.fixturenames
                item.fixturenames = [*item.fixturenames, "benchmark"]
        try:
            return (yield)
        finally:
            for item, fixture_names in original_fixture_names.items():
                item.fixturenames = fixture_names


def replay_latencies(result: Result, request: pytest.FixtureRequest) -> None:
    """Run one benchmark round per timed attempt of `result`, if the test of `request` is marked as a benchmark."""
    latencies_seconds = [attempt.e2e_ms / 1000 for attempt in result.samples if attempt.e2e_ms is not None]
    if _CLOCK not in request.node.stash or not latencies_seconds:
        return
    clock = request.node.stash[_CLOCK]
    remaining_latencies = iter(latencies_seconds)

    def advance_clock() -> None:
        clock.seconds += next(remaining_latencies, 0)  # --benchmark-cprofile makes one additional call

    request.getfixturevalue("benchmark").pedantic(advance_clock, rounds=len(latencies_seconds), iterations=1)
