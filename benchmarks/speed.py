"""Compare the run time of pytest-modeleval with that of other harnesses: python benchmarks/speed.py [NAME ...]

    latency    a first run with latency and memory on SmolLM2, against MemPalace's harness
    accuracy   a first run with only accuracy, against lm-eval and Inspect; then a rerun of the unchanged gate
    simulated  `latency` on a fake server with the simulated GPU of comparison/gpu_model.py
    overhead   2,020 samples on a zero-latency server, against all three harnesses
    clock      the reported TTFT and e2e latency against a minimal client's, on the simulated GPU and on SmolLM2
    endpoints  four simulated GPUs against one
    scale      collection, large runs, the baseline and the report

The harnesses run sequentially, and a ratio is a row's value divided by the first row's. Wall time includes starting a
real server and loading the model. CPU time and peak memory cover the harness's processes and exclude the server.
Token counts are the server's. For a managed server they are read from samples.jsonl, which omits warm-up requests.
comparison/other_harnesses.py describes the requirements and inputs of each harness. Linux only.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from comparison import BenchmarkError, scenarios
from comparison.other_harnesses import OTHER_HARNESSES
from comparison.scale import measure_scaling
from comparison.timing_accuracy import measure_timing_accuracy

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.tasks.dataset import get_packaged_datasets_directory

BENCHMARKS = {
    "latency": scenarios.measure_latency_run,
    "accuracy": scenarios.measure_accuracy_run,
    "simulated": scenarios.measure_simulated_run,
    "overhead": scenarios.measure_overhead,
    "clock": measure_timing_accuracy,
    "endpoints": scenarios.measure_endpoint_scaling,
    "scale": measure_scaling,
}
HARNESS_NAMES = (*scenarios.MODELEVAL_CONFIGURATIONS, *OTHER_HARNESSES)


def parse_path(text):
    """Return `text` as an absolute path."""
    return Path(text).absolute()


def parse_names(text):
    """Return the comma-separated names in `text`."""
    return text.split(",")


def parse_integers(text):
    """Return the comma-separated integers in `text`."""
    return [int(item) for item in text.split(",") if item]


def parse_options():
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_option = parser.add_argument
    add_option("names", nargs="*", metavar="NAME", help="the benchmarks to run (all)")
    add_option("--only", type=parse_names, default=[], help=f"a subset of {','.join(HARNESS_NAMES)}")
    add_option("--model", choices=("135M", "360M"), default="360M", help="the size of SmolLM2 (%(default)s)")
    add_option("--server", choices=("ollama", "llama.cpp"), default="ollama", help="the real server (%(default)s)")
    add_option("--datasets", type=parse_path, default=get_packaged_datasets_directory(), help="a datasets directory")
    add_option("--samples", type=int, help="samples per cell; scale ignores it")
    add_option("--max-tokens", type=int, help="an upper bound for every cell's max_tokens")
    add_option("--slots", type=int, default=4, help="server slots for lm-eval and Inspect (%(default)s)")
    add_option("--mempalace", type=parse_path, help="the MemPalace checkout")
    add_option("--mempalace-env", type=parse_path, help="the virtual environment of MemPalace")
    add_option("--lm-eval", type=parse_path, help="the virtual environment of lm-eval")
    add_option("--inspect", type=parse_path, help="the virtual environment of Inspect")
    add_option("--baseline", type=parse_path, help="accuracy: also gate the first run on this; recorded if missing")
    add_option("--rounds", type=int, default=4, help="clock: runs per client (%(default)s)")
    add_option("--models", type=int, default=12, help="endpoints: the number of models (%(default)s)")
    add_option("--collect", type=int, default=10_000, help="scale: cells to collect (%(default)s)")
    add_option(
        "--sizes", type=parse_integers, default="10000,30000,100000", help="scale: samples per run (%(default)s)"
    )
    add_option(
        "--gate-sizes", type=parse_integers, default="1000,100000", help="scale: samples per baseline (%(default)s)"
    )
    add_option("--cells", type=parse_integers, default="1,50", help="scale: cells per run (%(default)s)")
    add_option("--keep", action="store_true", help="do not delete the logs and results of a successful benchmark")
    options = parser.parse_args()
    for names, valid_names in ((options.names, BENCHMARKS), (options.only, HARNESS_NAMES)):
        if unknown_names := set(names) - set(valid_names):
            parser.error(f"unknown name {', '.join(sorted(unknown_names))}; expected any of {', '.join(valid_names)}")
    return options


def run_benchmark(name, options):
    """Run the benchmark `name` with `options` in a temporary directory, and return whether it completed."""
    directory = Path(tempfile.mkdtemp(prefix=f"modeleval-{name}-"))
    try:
        is_complete = BENCHMARKS[name](options, directory)
    except (BenchmarkError, RunError) as error:
        print(f"{name} FAILED: {error}")
        is_complete = False
    if options.keep or not is_complete:
        print(f"logs and results: {directory}", flush=True)
    else:
        shutil.rmtree(directory)
    return is_complete


if __name__ == "__main__":
    options = parse_options()
    completions = [run_benchmark(name, options) for name in options.names or BENCHMARKS]
    sys.exit(0 if all(completions) else 1)
