"""Measure the generation time and the size of a report on 1,500 cells.

    python benchmarks/report.py [DIRECTORY]

30 models have seeded random scores on the packaged samples in ten languages. A second run is the baseline.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.results import Attempt, Result
from pytest_modeleval.registry import get_builtin_tasks
from pytest_modeleval.storage.run_directory import RunDirectory
from pytest_modeleval.tasks.dataset import get_packaged_datasets_directory, load_samples

MODEL_COUNT = 30
LANGUAGES = ("en", "de", "es", "fr", "hi", "it", "ko", "pt-BR", "ru", "zh")
TASKS = [*modes for name, modes in get_builtin_tasks().items() if name != "chinese_qa"]


def build_attempt(task, sample, is_correct):
    """Return an attempt at `sample` of `task`, whose reply is the expected one if `is_correct`."""
    expected = task.format_expected(sample.row)
    return Attempt(
        id=sample.id,
        hash=sample.hash,
        repeat=0,
        reply=expected if is_correct else expected[::-1],
        outcome="ok",
        score=float(is_correct),
        input=task.build_messages(sample.row)[-1]["content"],
        expected=expected,
    )


def generate_results(rng, model_index, task_samples, accuracy_offset):
    """Yield the results of model `model_index` for the pairs of task and samples in `task_samples`.

    The values are drawn from `rng`. `accuracy_offset` is added to the probability of a correct reply.
    """
    probability = 0.45 + model_index / 80 + rng.random() / 10 + accuracy_offset
    size_mb = 300 * (model_index + 1)
    for task, samples in task_samples:
        for language in LANGUAGES:
            attempts = tuple(build_attempt(task, sample, rng.random() < probability) for sample in samples)
            yield Result(
                f"model-{model_index}:q4",
                task.name,
                task.mode,
                language,
                n_samples=len(attempts),
                accuracy=fmean(attempt.score for attempt in attempts),
                e2e_p50_ms=round(size_mb / 10 * (1 + rng.random()), 2),
                vram_resident_mb=size_mb,
                extras_json=json.dumps({"data_hash": task.name, "weights_mb": size_mb}),
                host="bench",
                samples=attempts,
            )


def write_run(path, accuracy_offset):
    """Write a run directory at `path`, with every model's accuracy raised by `accuracy_offset`."""
    settings = Settings(candidates="unused", datasets="unused", output=path)
    run_directory = RunDirectory.create(settings, path)
    rng = random.Random(1)
    datasets_directory = get_packaged_datasets_directory()
    task_samples = [
        (task, load_samples(task, datasets_directory / task.name / "dataset.jsonl", "en")) for task in TASKS
    ]
    for model_index in range(MODEL_COUNT):
        for result in generate_results(rng, model_index, task_samples, accuracy_offset):
            run_directory.add_result(result)
    run_directory.finish(exit_status=0, failures=[])


def main(directory):
    """Write two runs to `directory`, and time `modeleval report` on them with and without a baseline."""
    write_run(directory / "old", accuracy_offset=0.02)
    write_run(directory / "new", accuracy_offset=0)
    program = Path(sys.executable).with_name("modeleval")
    baseline_flags = "--against", directory / "old"
    flags_by_name = {"plain": (), "against": baseline_flags, "significant": (*baseline_flags, "--gate=significant")}
    for name, flags in flags_by_name.items():
        output_directory = directory / name
        command = [program, "report", directory / "new", "--output", output_directory, *flags]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        report_mb = (output_directory / "report.html").stat().st_size / 1e6
        summary_kb = (output_directory / "summary.md").stat().st_size / 1e3
        print(f"{name}: {seconds:.1f} s, report.html {report_mb:.1f} MB, summary.md {summary_kb:.1f} kB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory))
