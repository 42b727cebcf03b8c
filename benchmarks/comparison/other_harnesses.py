"""Run the other harnesses offline, each in its own virtual environment and on a new server.

MemPalace is `benchmarks/model_eval` of MemPalace/mempalace at commit 9b7cfc9940846f9bb06bdfe40476ca34b504ab4b, and
needs PyYAML. It runs unmodified: with its own prompts and scorers, temperature 0.1 and sequential requests.

lm-eval is `lm-eval[api]` from PyPI, and Inspect is `inspect-ai` with `openai`. They receive pytest-modeleval's prompts
and request parameters, and use all server slots. Neither has its scorers, so those run on their replies afterwards.
If a cell needs the embedder, that step is included in their metrics and also shown separately. Otherwise only their
own exact-match scoring is timed. lm-eval runs from its command line, which takes several seconds to index its
built-in tasks.
"""

import copy
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from pytest_modeleval.backends.chat_completions import build_response_format
from pytest_modeleval.core.chat import Request

from . import BENCHMARKS_DIRECTORY, BenchmarkError
from .servers import EMBEDDER_TAG, MODEL_TAG, TOKEN_LIMITED_TAG
from .table import Measurement
from .usage import ResourceUsage, measure_command
from .workload import SAMPLING, TASKS, get_max_tokens, read_jsonl, write_jsonl

_REQUEST_TIMEOUT_SECONDS = 3600
_ENABLED_VARIABLES = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "PYTHONUTF8")


def _build_environment(home_directory, instance):
    """Return variables for `home_directory` and the server `instance`, without the user's keys, proxies or caches."""
    return {
        "PATH": os.defpath,
        "HOME": str(home_directory),
        "OLLAMA_HOST": instance.embed_url or instance.url,
        "OPENAI_API_KEY": "none",
        "LOCAL_API_KEY": "none",
        "LOCAL_BASE_URL": f"{instance.url}/v1",
        **dict.fromkeys(_ENABLED_VARIABLES, "1"),
    }


def _find_program(venv_directory, name, option):
    """Return the path of the program `name` in `venv_directory`, which is the value of the command-line `option`."""
    if not (venv_directory and (venv_directory / "bin" / name).exists()):
        raise BenchmarkError(f"{option} must be the path of a virtual environment that has bin/{name}")
    return venv_directory / "bin" / name


def _run_mempalace(options, directory, server, workload):
    """Measure the MemPalace of `options` on `workload` and `server`, with its output in `directory`."""
    python = _find_program(options.mempalace_env, "python", "--mempalace-env")
    if not options.mempalace:
        raise BenchmarkError("--mempalace must be the path of a MemPalace checkout")
    directory.mkdir()
    with server.start(needs_embedder=workload.needs_embedder) as instance:
        command = [
            *(python, "-m", "benchmarks.model_eval.orchestrator"),
            f"--candidates={TOKEN_LIMITED_TAG}",
            f"--tasks={','.join(workload.sample_counts)}",
            f"--dataset-dir={workload.directory}",
            f"--output={directory / 'results.csv'}",
            f"--endpoint={instance.url}",
            f"--llm-provider={'ollama' if server.backend == 'ollama' else 'openai-compat'}",
            f"--embed-endpoint={instance.embed_url or instance.url}",
            f"--embed-model={EMBEDDER_TAG}",
        ]
        environment = _build_environment(directory, instance)
        usage = measure_command(command, options.mempalace, environment, directory / "run.log")
        statistics = instance.get_statistics()

    with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
        rows = {f"{row['task']}:{row['mode']}": row for row in csv.DictReader(file)}
    errors = [row["error"] for row in rows.values() if row["error"]]
    reply_count = statistics["reply_count"] - len(workload.sample_counts)  # it sends one warm-up request per cell
    if errors or rows.keys() != workload.sample_counts.keys() or reply_count != workload.sample_count:
        raise BenchmarkError(
            f"{reply_count} of {workload.sample_count} samples have a reply; see {directory}. {' '.join(errors)}"
        )
    # Its `n_samples` excludes empty replies and those on which its scorer fails.
    accuracy = fmean(
        float(row["accuracy"]) * int(row["n_samples"]) / workload.sample_counts[cell] for cell, row in rows.items()
    )
    excluded_count = workload.sample_count - sum(int(row["n_samples"]) for row in rows.values())
    note = f"{excluded_count} replies that it excluded are scored as 0" if excluded_count else ""
    usage = copy.replace(usage, wall_seconds=usage.wall_seconds + instance.start_and_stop_seconds)
    return Measurement(usage, statistics["token_count"], accuracy, note=note)


class _PromptFileHarness:
    """A harness that reads each cell of `workload` from `<task name>.jsonl` in `directory`, and sends it to `server`.

    `options` has its virtual environment and its number of slots.
    """

    def __init__(self, options, directory, server, workload):
        self._options = options
        self._directory = directory
        self._server = server
        self._workload = workload
        self._task_names = {cell: cell.replace(":", "_") for cell in workload.sample_counts}

    def _prepare_command(self, url):
        """Write the harness's task files, and return the command that runs them on the server at `url`."""
        raise NotImplementedError

    def _read_replies(self, task_name, environment):
        """Return the logged replies of `task_name` by sample id. `environment` is for any subprocess."""
        raise NotImplementedError

    def _build_request_parameters(self, cell):
        """Return the sampling parameters, `max_tokens` and response format for `cell`."""
        parameters = SAMPLING | {"max_tokens": get_max_tokens(cell, self._workload.token_limit)}
        if not TASKS[cell].json_mode:
            return parameters
        if self._server.backend == "ollama":
            return parameters | {"response_format": {"type": "json_object"}}
        request = Request(messages=[], sampling=frozendict(), max_tokens=0, json_mode=True)
        return parameters | build_response_format(request)

    def run_evaluation(self):
        """Run the harness, score its replies, and return the measurement."""
        for cell, task_name in self._task_names.items():
            write_jsonl(self._directory / f"{task_name}.jsonl", self._workload.build_prompts(cell))
        with self._server.start(slot_count=self._options.slots) as instance:
            environment = _build_environment(self._directory, instance)
            command = self._prepare_command(instance.url)
            usage = measure_command(command, self._directory, environment, self._directory / "run.log")
            statistics = instance.get_statistics()

        replies = {cell: self._read_replies(task_name, environment) for cell, task_name in self._task_names.items()}
        logged_count = sum(map(len, replies.values()))
        reply_count = min(logged_count, statistics["reply_count"])
        expected_count = self._workload.sample_count
        if reply_count != expected_count:
            raise BenchmarkError(f"{reply_count} of {expected_count} samples have a reply; see {self._directory}")
        truncated_texts = {text.strip() for text in statistics["truncated_texts"]}
        scoring_usage, accuracy = self._score_replies(replies, truncated_texts)
        if not self._workload.needs_embedder:
            scoring_usage = ResourceUsage(wall_seconds=0, cpu_seconds=0, peak_mb=0)
        total_usage = ResourceUsage(
            wall_seconds=instance.start_and_stop_seconds + usage.wall_seconds + scoring_usage.wall_seconds,
            cpu_seconds=usage.cpu_seconds + scoring_usage.cpu_seconds,
            peak_mb=max(usage.peak_mb, scoring_usage.peak_mb),
        )
        return Measurement(total_usage, statistics["token_count"], accuracy, scoring_usage.wall_seconds or None)

    def _score_replies(self, replies, truncated_texts):
        """Score `replies` in a subprocess. Return its resource usage and the mean accuracy of the cells.

        A reply in `truncated_texts` scores 0, as it does in pytest-modeleval.
        """
        usable_replies = {
            cell: {sample_id: "" if text.strip() in truncated_texts else text for sample_id, text in texts.items()}
            for cell, texts in replies.items()
        }
        replies_path = self._directory / "replies.json"
        scores_path = self._directory / "scores.json"
        replies_path.write_text(json.dumps(usable_replies))
        command = [sys.executable, "-m", "comparison.scoring", self._workload.directory, replies_path, scores_path]
        usage = measure_command(command, BENCHMARKS_DIRECTORY, os.environ, self._directory / "scoring.log")
        return usage, fmean(json.loads(scores_path.read_text()))


class _LmEvalHarness(_PromptFileHarness):
    def _prepare_command(self, url):
        for cell, task_name in self._task_names.items():
            task = {
                "task": task_name,
                "dataset_path": "json",
                "dataset_kwargs": {"data_files": {"test": str(self._directory / f"{task_name}.jsonl")}},
                "test_split": "test",
                "output_type": "generate_until",
                "description": "{{system}}",
                "doc_to_text": "user",
                "doc_to_target": "target",
                "generation_kwargs": {"until": [], **self._build_request_parameters(cell)},
                "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
            }
            (self._directory / f"{task_name}.yaml").write_text(json.dumps(task, indent=1))
        model_arguments = [
            f"model={MODEL_TAG}",
            f"base_url={url}/v1/chat/completions",
            f"num_concurrent={self._options.slots}",
            f"timeout={_REQUEST_TIMEOUT_SECONDS}",
        ]
        return [
            _find_program(self._options.lm_eval, "lm_eval", "--lm-eval"),
            *("--model", "local-chat-completions", "--model_args", ",".join(model_arguments)),
            *("--tasks", ",".join(f"{task_name}.yaml" for task_name in self._task_names.values())),
            *("--apply_chat_template", "--log_samples", "--output_path", "logs"),
        ]

    def _read_replies(self, task_name, environment):
        log_paths = self._directory.glob(f"logs/*/samples_{task_name}_*.jsonl")
        return {row["doc"]["id"]: row["resps"][0][0] or "" for path in log_paths for row in read_jsonl(path)}


class _InspectHarness(_PromptFileHarness):
    def _prepare_command(self, url):
        parameters = {task_name: self._build_request_parameters(cell) for cell, task_name in self._task_names.items()}
        (self._directory / "cells.json").write_text(json.dumps(parameters))
        shutil.copy(Path(__file__).with_name("inspect_job.py"), self._directory / "job.py")
        python = _find_program(self._options.inspect, "python", "--inspect")
        return [python, "job.py", f"openai-api/local/{MODEL_TAG}", str(self._options.slots)]

    def _read_replies(self, task_name, environment):
        replies = {}
        for path in self._directory.glob(f"logs/*_{task_name.replace('_', '-')}_*.eval"):
            command = [_find_program(self._options.inspect, "inspect", "--inspect"), "log", "dump", path]
            process = subprocess.run(command, env=environment, capture_output=True, check=True)
            samples = json.loads(process.stdout).get("samples") or ()
            replies |= {sample["id"]: sample["output"]["completion"] for sample in samples if not sample.get("error")}
        return replies


#: Each function takes `options`, `directory`, `server` and `workload`, and returns a Measurement.
OTHER_HARNESSES = {
    "mempalace": _run_mempalace,
    "lm-eval": lambda *arguments: _LmEvalHarness(*arguments).run_evaluation(),
    "inspect": lambda *arguments: _InspectHarness(*arguments).run_evaluation(),
}
