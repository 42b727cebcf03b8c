"""Run pytest-modeleval from the command line, in a separate project whose reply cache is initially empty."""

import contextlib
import csv
import json
import os
import sys
from statistics import fmean

from pytest_modeleval.core.files import get_cache_directory

from . import BenchmarkError
from .table import Measurement
from .usage import measure_command
from .workload import EMBED_MODEL, read_jsonl

_SHARED_CACHE_DIRECTORIES = ("servers", "weights", "digests")
#: Development dependencies, which a user's installation does not have.
_DISABLED_PLUGINS = ("hypothesispytest", "randomly", "timeout")
_SAMPLE_KEY_FIELDS = ("model_tag", "task", "mode", "language", "id")
_TEST_SOURCE = "def test_cell(result, baseline):\n    assert result == baseline\n"


def _create_cache(cache_directory):
    """Create `cache_directory` unless it exists, with links to only the user's installed servers and weights."""
    if not cache_directory.exists():
        cache_directory.mkdir(parents=True)
        for name in _SHARED_CACHE_DIRECTORIES:
            (cache_directory / name).symlink_to(get_cache_directory(name))


class Project:
    """A project in `directory` that evaluates `workload` on `server`. `candidates` replaces those of `server`."""

    def __init__(self, directory, server, workload, candidates=None):
        self.directory = directory
        self._server = server
        self._workload = workload
        self._candidates = candidates or server.candidates
        self._environment = os.environ | {"MODELEVAL_CACHE_DIR": directory / "cache"}
        if server.is_real:
            self._environment["OLLAMA_MODELS"] = server.model_store
        _create_cache(directory / "cache")
        (directory / "bench").mkdir(exist_ok=True)
        (directory / "bench/test_models.py").write_text(_TEST_SOURCE)
        (directory / "pytest.ini").write_text("[pytest]\n")
        (directory / "candidates.yaml").write_text(json.dumps({"candidates": self._candidates}, indent=1))

    def run_command(self, run_name, *command):
        """Run `command` with its output in `<run_name>.log`, and return its resource usage."""
        return measure_command(command, self.directory, self._environment, self.directory / f"{run_name}.log")

    def run_pytest(self, run_name, *flags):
        """Run pytest with `flags` and the output directory `run_name`, and return its resource usage."""
        command = [
            *(sys.executable, "-m", "pytest", "bench"),
            *(f"-pno:{plugin}" for plugin in _DISABLED_PLUGINS),
            f"--modeleval-datasets={self._workload.directory}",
            f"--modeleval-tasks={','.join(self._workload.sample_counts)}",
            f"--modeleval-embed-model={EMBED_MODEL}",
            "--modeleval-offline",
            f"--modeleval-output={self.directory / run_name}",
            *flags,
        ]
        return self.run_command(run_name, *command)

    def run_evaluation(self, run_name, *flags, endpoint_count=1):
        """Evaluate the workload as `run_name` with `flags`, and return the measurement.

        A real model runs on a managed server, and a fake one on `endpoint_count` external servers.
        """
        if self._server.is_real:
            usage = self.run_pytest(run_name, "--modeleval-managed", *flags)
            return self.read_measurement(run_name, usage)
        with contextlib.ExitStack() as stack:
            instances = [stack.enter_context(self._server.start()) for _ in range(endpoint_count)]
            urls = ",".join(instance.url for instance in instances)
            usage = self.run_pytest(run_name, f"--modeleval-endpoint={urls}", *flags)
            token_count = sum(instance.get_statistics()["token_count"] for instance in instances)
            return self.read_measurement(run_name, usage, token_count)

    def read_attempts(self, run_name):
        """Return an iterator over the attempts of the run `run_name`."""
        return read_jsonl(self.directory / run_name / "samples.jsonl")

    def read_measurement(self, run_name, usage, server_token_count=None):
        """Return the measurement of the run `run_name` with `usage`. Raise BenchmarkError if a sample has no score.

        If `server_token_count` is None, the token count is the sum over the attempts that were not cached.
        """
        scored_keys = set()
        token_count = loop_count = 0
        for attempt in self.read_attempts(run_name):
            if attempt["score"] is not None:
                scored_keys.add(tuple(attempt[field] for field in _SAMPLE_KEY_FIELDS))
            if not attempt.get("reused"):
                token_count += attempt.get("output_tokens") or 0
                if attempt["outcome"] == "looped":
                    loop_count += 1
        expected_count = self._workload.sample_count * len(self._candidates)
        if len(scored_keys) != expected_count:
            log_path = self.directory / f"{run_name}.log"
            raise BenchmarkError(f"{len(scored_keys)} of {expected_count} samples were scored; see {log_path}")
        with (self.directory / run_name / "results.csv").open(encoding="utf-8-sig", newline="") as file:
            accuracy = fmean(float(row["accuracy"]) for row in csv.DictReader(file))
        if server_token_count is not None:
            return Measurement(usage, server_token_count, accuracy)
        note = f"excludes the tokens of {loop_count} replies truncated by loop detection" if loop_count else ""
        return Measurement(usage, token_count, accuracy, note=note)
