"""Measure how collection, a run, the gate and the report scale with input size, on a zero-latency server."""

import copy
import shutil
import sys
from functools import partial
from pathlib import Path

from pytest_modeleval.tasks.dataset import find_languages

from . import BenchmarkError
from .modeleval_runner import Project
from .servers import FakeServer
from .table import Measurement, Table
from .workload import DEFAULT_CELLS, TASKS, Workload, create_synthetic_workload


def _measure_collection(options, directory):
    """Measure the collection of about `options.collect` cells, from a project in `directory`."""
    cells_per_model = sum(len(find_languages(options.datasets / TASKS[cell].name)) for cell in DEFAULT_CELLS)
    model_count = max(options.collect // cells_per_model, 1)
    workload = Workload(options.datasets, dict.fromkeys(DEFAULT_CELLS, 0))
    project = Project(directory, FakeServer("instant", model_count), workload)
    project.run_pytest("warm-up", "--collect-only", "-q")
    usage = project.run_pytest("collect", "--collect-only", "-q")
    collected_count = (directory / "collect.log").read_text().count("::test_cell[")
    expected_count = model_count * cells_per_model
    if collected_count != expected_count:
        raise BenchmarkError(f"{collected_count} of {expected_count} cells were collected")
    return Measurement(usage, note=f"{collected_count:,} cells")


def _measure_run(directory, workload, *flags):
    """Measure a run of `workload` with the pytest `flags`, from a project in `directory`."""
    measurement = Project(directory, FakeServer("instant"), workload).run_evaluation("run", *flags)
    sample_ms = measurement.usage.wall_seconds / workload.sample_count * 1000
    return copy.replace(measurement, note=f"{sample_ms:.3f} ms per sample")


def _measure_report(directory, workload, *arguments):
    """Measure `modeleval report` with `arguments`, from a project for `workload` in `directory`."""
    program = Path(sys.executable).with_name("modeleval")
    output_directory = directory / "report"
    project = Project(directory, FakeServer("instant"), workload)
    usage = project.run_command("report", program, "report", *arguments, "--output", output_directory)
    report_mb = (output_directory / "report.html").stat().st_size / 1e6
    return Measurement(usage, note=f"report.html is {report_mb:.1f} MB")


def _add_gate_rows(table, directory, workload):
    """Add rows to `table` for recording a baseline of `workload` in `directory`, checking it and reporting on it."""
    baseline_path = directory / "baseline"
    baseline_flag = f"--modeleval-baseline={baseline_path}"
    checked_run = directory / "check/run"
    steps = {
        "record": partial(_measure_run, directory / "record", workload, baseline_flag, "--modeleval-update-baseline"),
        "check": partial(_measure_run, directory / "check", workload, baseline_flag),
        "report": partial(_measure_report, directory / "report", workload, checked_run, "--against", baseline_path),
    }
    for name, run_step in steps.items():
        if not table.add_row(f"{name} {workload.sample_count:,}", run_step):
            return


def measure_scaling(options, directory):
    """Print tables for the sizes in `options`, with files in `directory`. Return whether every run completed."""
    table = Table("Collection", shows_ratios=False)
    table.add_row("collect", partial(_measure_collection, options, directory / "collect"))
    has_failure = table.has_failure
    for cell_count in options.cells:
        table = Table(f"Samples in {cell_count} cell(s)", shows_ratios=False)
        for sample_count in sorted({*options.sizes, *options.gate_sizes}):
            size_directory = directory / f"{sample_count}-in-{cell_count}"
            workload = create_synthetic_workload(options.datasets, size_directory / "data", sample_count, cell_count)
            if sample_count in options.sizes:
                measure_run = partial(_measure_run, size_directory / "plain", workload)
                table.add_row(f"run {workload.sample_count:,}", measure_run)
            if sample_count in options.gate_sizes:
                _add_gate_rows(table, size_directory, workload)
            if not (options.keep or table.has_failure):
                shutil.rmtree(size_directory)  # it can take hundreds of megabytes
        has_failure |= table.has_failure
    return not has_failure
