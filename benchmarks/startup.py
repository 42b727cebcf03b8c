"""Measure the time that the plugin adds to pytest's startup in a project that has no cell.

Runs one trivial test alternately without and with the plugin, and prints the median of the paired differences.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIR_COUNT = 60


def measure_pytest_ms(directory, *flags):
    """Run pytest with `flags` in `directory`, and return its wall time in milliseconds."""
    start_time = time.perf_counter()
    # Other plugins would only add variance to both measurements.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "pytest", *flags]
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    return (time.perf_counter() - start_time) * 1000


def measure_pair(directory):
    """Return the milliseconds that pytest takes in `directory` without the plugin, and with it."""
    # Both runs load a plugin by its entry point name, so both include the time to list the entry points.
    common_flags = ("-p", "metadata")
    without_plugin_ms = measure_pytest_ms(directory, *common_flags)
    with_plugin_ms = measure_pytest_ms(directory, *common_flags, "-p", "modeleval")
    return without_plugin_ms, with_plugin_ms


def main():
    """Measure PAIR_COUNT pairs after one warm-up pair, and print the summary."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_it.py").write_text("def test_it():\n    assert 1 + 1 == 2\n")
        measure_pair(directory)
        pairs = [measure_pair(directory) for _ in range(PAIR_COUNT)]
    baseline_ms = statistics.median(without_plugin_ms for without_plugin_ms, _ in pairs)
    differences = [with_plugin_ms - without_plugin_ms for without_plugin_ms, with_plugin_ms in pairs]
    lower_quartile, added_ms, upper_quartile = statistics.quantiles(differences, n=4)
    ratio = (baseline_ms + added_ms) / baseline_ms
    print(f"without the plugin: {baseline_ms:.0f} ms")
    print(f"added: {added_ms:.1f} ms (quartiles {lower_quartile:.1f} to {upper_quartile:.1f}), {ratio:.3f}x")


if __name__ == "__main__":
    main()
