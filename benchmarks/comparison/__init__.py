"""The modules of benchmarks/speed.py."""

from pathlib import Path

#: The directory from which `python -m comparison.MODULE` can import this package.
BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent.parent


class BenchmarkError(Exception):
    """A harness did not complete its workload, so its measurement is invalid."""
