"""The benchmarks that run several harnesses or configurations sequentially on one workload.

Each `measure_*` function takes the command-line `options` and a `directory` for its files, prints a table, and
returns whether every run completed.
"""

import contextlib
import copy
from functools import partial

from . import BenchmarkError
from .modeleval_runner import Project
from .other_harnesses import OTHER_HARNESSES
from .servers import EMBEDDER_TAG, FakeServer, RealServer
from .table import Table
from .workload import (
    CALIBRATION_CELL,
    CLOSED_ROOMS_CELL,
    DEFAULT_CELLS,
    create_english_workload,
    create_synthetic_workload,
)

#: The pytest flags of each configuration of pytest-modeleval, by its name in `--only`.
MODELEVAL_CONFIGURATIONS = {
    "ours": (),
    "ours-one-slot": ("--modeleval-slots=1",),
    "ours-ollama-embedder": (f"--modeleval-embed-model=ollama:{EMBEDDER_TAG}",),
}
_DEFAULT_CONFIGURATION = "ours"
_NO_LATENCY_FLAG = "--modeleval-latency-samples=0"
_OVERHEAD_SAMPLE_COUNT = 2020


def _create_default_workload(options, directory):
    """Write the default cells to `directory`, with the limits in `options`, and return the workload."""
    return create_english_workload(
        options.datasets, directory / "data", DEFAULT_CELLS, options.samples, options.max_tokens
    )


def create_real_server(options, directory, workload):
    """Return the real server that `options` selects for `workload`, with its model store in `directory`.

    One untimed run adds pytest-modeleval's tag to the store, and loads the weights into the page cache.
    """
    server = RealServer(options.server, options.model, directory / "store", workload.max_tokens)
    warm_up_workload = create_english_workload(
        options.datasets, directory / "import-data", [CALIBRATION_CELL], sample_limit=1, token_limit=4
    )
    Project(directory / "import", server, warm_up_workload).run_evaluation("run")
    return server


def _run_harness(name, options, directory, server, workload, flags=()):
    """Measure the harness `name` on `workload` and `server`, with its files in `directory`.

    Another harness receives `options`, and pytest-modeleval receives `flags`.
    """
    if name in OTHER_HARNESSES:
        return OTHER_HARNESSES[name](options, directory, server, workload)
    return Project(directory, server, workload).run_evaluation("first", *MODELEVAL_CONFIGURATIONS[name], *flags)


def _compare_harnesses(title, other_names, options, directory, server, workload, flags=(), rerun_gate=None):
    """Print the table `title` for pytest-modeleval and the harnesses `other_names`. Return whether all completed.

    `rerun_gate` receives the measurement of the default configuration, and returns another row's. The remaining
    parameters are those of `_run_harness`.
    """
    selected_names = options.only or (_DEFAULT_CONFIGURATION, *other_names)
    names = [name for name in (*MODELEVAL_CONFIGURATIONS, *other_names) if name in selected_names]
    # An untimed run compiles bytecode and fills the page cache. The timed run reports any error.
    warm_up_workload = create_english_workload(
        options.datasets, directory / "warm-up-data", workload.sample_counts, sample_limit=1
    )
    for name in names:
        with contextlib.suppress(BenchmarkError):
            _run_harness(name, options, directory / f"{name}-warm-up", FakeServer("instant"), warm_up_workload)

    model_description = f"SmolLM2-{options.model} on {options.server}, " if server.is_real else ""
    table = Table(f"{title}: {model_description}{workload.sample_count:,} samples", shows_accuracy=server.is_real)
    for name in names:
        run_harness = partial(_run_harness, name, options, directory / name, server, workload, flags)
        measurement = table.add_row(name, run_harness)
        if measurement and name == _DEFAULT_CONFIGURATION and rerun_gate:
            table.add_row(f"{name}, gate rerun", partial(rerun_gate, measurement))
    return not table.has_failure


def measure_latency_run(options, directory):
    """Compare a first run that measures latency and memory with MemPalace's, on a real server."""
    workload = _create_default_workload(options, directory)
    server = create_real_server(options, directory, workload)
    return _compare_harnesses("First run with latency and memory", ["mempalace"], options, directory, server, workload)


def _rerun_gate(project_directory, server, workload, baseline_path, first_measurement):
    """Rerun `workload` on `server` in `project_directory`, and return a measurement relative to `first_measurement`.

    The baseline is `baseline_path`, or else the first run. Raise BenchmarkError unless every reply was cached.
    """
    project = Project(project_directory, server, workload)
    baseline_flag = f"--modeleval-baseline={baseline_path or project_directory / 'first'}"
    measurement = project.run_evaluation("rerun", _NO_LATENCY_FLAG, baseline_flag)
    uncached_count = sum(not attempt.get("reused") for attempt in project.read_attempts("rerun"))
    if not first_measurement.usage.has_loaded_model:
        raise BenchmarkError("no model load was detected in the first run, so none would be detected in the rerun")
    if uncached_count or measurement.usage.has_loaded_model:
        load_description = "a model" if measurement.usage.has_loaded_model else "no model"
        raise BenchmarkError(f"the rerun sent {uncached_count} requests and loaded {load_description}")
    speedup = first_measurement.usage.wall_seconds / measurement.usage.wall_seconds
    return copy.replace(measurement, note=f"{speedup:.1f}x as fast; no model was loaded")


def measure_accuracy_run(options, directory):
    """Compare a first run that measures only accuracy with lm-eval's and Inspect's, then rerun the gate."""
    workload = _create_default_workload(options, directory)
    server = create_real_server(options, directory, workload)
    flags = [_NO_LATENCY_FLAG]
    if options.baseline:
        flags.append(f"--modeleval-baseline={options.baseline}")
        if not options.baseline.exists():
            Project(directory / "record", server, workload).run_evaluation("run", *flags, "--modeleval-update-baseline")
    rerun_gate = partial(_rerun_gate, directory / _DEFAULT_CONFIGURATION, server, workload, options.baseline)
    title = f"First run, accuracy only, other harnesses on {options.slots} slots"
    return _compare_harnesses(title, ["lm-eval", "inspect"], options, directory, server, workload, flags, rerun_gate)


def measure_simulated_run(options, directory):
    """Compare a first run that measures latency and memory with MemPalace's, on the simulated GPU."""
    workload = _create_default_workload(options, directory)
    title = "SIMULATED GPU, first run with latency and memory"
    return _compare_harnesses(title, ["mempalace"], options, directory, FakeServer("gpu"), workload)


def measure_overhead(options, directory):
    """Compare all harnesses on a server with zero latency."""
    sample_count = options.samples or _OVERHEAD_SAMPLE_COUNT
    workload = create_synthetic_workload(options.datasets, directory / "data", sample_count)
    title = "Overhead on a zero-latency server"
    return _compare_harnesses(title, list(OTHER_HARNESSES), options, directory, FakeServer("instant"), workload)


def measure_endpoint_scaling(options, directory):
    """Compare a run on four simulated GPUs with a run on one."""
    cells = [CLOSED_ROOMS_CELL, CALIBRATION_CELL]
    workload = create_english_workload(options.datasets, directory / "data", cells, options.samples)
    server = FakeServer("gpu", options.models)
    table = Table(f"SIMULATED GPUs: {options.models} models, {workload.sample_count} samples each")
    parallel_project = Project(directory / "four", server, workload)
    table.add_row("four endpoints", partial(parallel_project.run_evaluation, "run", "-n4", endpoint_count=4))
    sequential_project = Project(directory / "one", server, workload)
    table.add_row("one endpoint", partial(sequential_project.run_evaluation, "run"))
    return not table.has_failure
