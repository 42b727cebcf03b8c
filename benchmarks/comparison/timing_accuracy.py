"""Compare the TTFT and e2e latency that pytest-modeleval reports with those that a minimal HTTP client measures.

The two clients alternate, each on a new server, so no prompt is cached. A sample's latency is its median over the
rounds. The reported difference is the median over the samples that had the same reply in every round.
"""

import contextlib
import http.client
import json
import time
from collections import defaultdict
from statistics import median, quantiles
from urllib.parse import urlsplit

from . import BenchmarkError
from .gpu_model import REPLY_TOKEN_COUNTS, compute_idle_latency_seconds
from .modeleval_runner import Project
from .scenarios import create_real_server
from .servers import MODEL_TAG, FakeServer
from .workload import CLOSED_ROOMS_CELL, NUM_CTX, SAMPLING, create_english_workload

_DEFAULT_SAMPLE_COUNT = 20
_REQUEST_TIMEOUT_SECONDS = 120
_METRICS = ("ttft_ms", "e2e_ms")


def _build_request(backend, system_prompt, user_prompt, max_tokens):
    """Return the path and the JSON body of a streamed request to `backend` for the prompts and `max_tokens`."""
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": user_prompt}]
    if backend == "ollama":
        path = "/api/chat"
        parameters = {"options": SAMPLING | {"num_ctx": NUM_CTX, "num_predict": max_tokens}}
    else:
        path = "/v1/chat/completions"
        parameters = SAMPLING | {"max_tokens": max_tokens}
    return path, json.dumps({"model": MODEL_TAG, "messages": messages, **parameters, "stream": True})


def _time_request(connection, backend, system_prompt, user_prompt, max_tokens):
    """Send the request of `_build_request` on `connection`. Return its `reply`, `ttft_ms` and `e2e_ms`."""
    path, body = _build_request(backend, system_prompt, user_prompt, max_tokens)
    attempt = {"reply": ""}
    start_time = time.perf_counter()
    connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
    for line in connection.getresponse():
        elapsed_ms = (time.perf_counter() - start_time) * 1000
        payload = line.removeprefix(b"data: ")
        if not payload.startswith(b"{"):
            continue
        frame = json.loads(payload)
        choice = (frame.get("choices") or [{}])[0]
        message = frame.get("message") or choice.get("delta") or {}
        if text := message.get("content"):
            attempt.setdefault("ttft_ms", elapsed_ms)
            attempt["reply"] += text
        if frame.get("done") or choice.get("finish_reason"):
            attempt.setdefault("e2e_ms", elapsed_ms)
    if backend != "ollama":
        connection.close()  # llama-server closes the connection after a stream
    return attempt


def _run_minimal_client(directory, server, workload, url):
    """Send `workload` to `server` at `url` with `http.client`, and return the attempts. `directory` is unused."""
    prompts = list(workload.build_prompts(CLOSED_ROOMS_CELL))
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=_REQUEST_TIMEOUT_SECONDS)
    attempts = []
    with contextlib.closing(connection):
        _time_request(connection, server.backend, prompts[0]["system"], "This is a warm-up.", max_tokens=4)
        for prompt in prompts:
            attempt = _time_request(connection, server.backend, prompt["system"], prompt["user"], workload.max_tokens)
            attempts.append({"id": prompt["id"], **attempt})
    return attempts


def _run_modeleval(directory, server, workload, url):
    """Send `workload` to `server` at `url` from a project in `directory`, and return the attempts."""
    project = Project(directory, server, workload, [{"tag": MODEL_TAG, "backend": server.backend, "endpoint": url}])
    usage = project.run_pytest("run", f"--modeleval-latency-samples={workload.sample_count}")
    project.read_measurement("run", usage)  # raises if a sample has no score
    return project.read_attempts("run")


def _collect_attempts(directory, server, workload, round_count):
    """Run both clients on `workload` and `server` `round_count` times, with their files in `directory`.

    Return a dictionary for each sample, which maps each client function to its attempts.
    """
    attempts_by_id = defaultdict(lambda: defaultdict(list))
    clients = [_run_modeleval, _run_minimal_client]
    for round_index in range(round_count):
        for run_client in clients:
            with server.start(counts_tokens=False) as instance:
                for attempt in run_client(directory / str(round_index), server, workload, instance.url):
                    attempts_by_id[attempt["id"]][run_client].append(attempt)
        clients.reverse()
    return attempts_by_id.values()


def _is_comparable(attempts_by_client):
    """Return whether all attempts in `attempts_by_client` were timed and have the same reply."""
    attempts = [*client_attempts for client_attempts in attempts_by_client.values()]
    are_timed = all(attempt.get(metric) for attempt in attempts for metric in _METRICS)
    return are_timed and len({attempt["reply"].strip() for attempt in attempts}) == 1


def _compute_medians(samples, client, metric):
    """Return, for each of `samples`, the median of `metric` over the attempts of `client`."""
    return [median(attempt[metric] for attempt in sample[client]) for sample in samples]


def _compare_clients(title, directory, server, workload, round_count):
    """Print `title` and the differences between the clients. `_collect_attempts` receives the other arguments."""
    samples = list(filter(_is_comparable, _collect_attempts(directory, server, workload, round_count)))
    if len(samples) < 2:
        raise BenchmarkError(f"{title}: {len(samples)} samples were timed with the same reply in every round; need 2")
    print(f"\n{title}: {len(samples)} of {workload.sample_count} samples, {round_count} rounds")
    for metric in _METRICS:
        modeleval_ms = _compute_medians(samples, _run_modeleval, metric)
        reference_ms = _compute_medians(samples, _run_minimal_client, metric)
        differences = [actual - reference for actual, reference in zip(modeleval_ms, reference_ms, strict=True)]
        lower_quartile, median_difference, upper_quartile = quantiles(differences, n=4, method="inclusive")
        print(
            f"{metric:8} modeleval {median(modeleval_ms):8.2f}  http.client {median(reference_ms):8.2f}  "
            f"difference {median_difference:+.2f} ms, {median_difference / median(reference_ms):+.1%} "
            f"(quartiles {lower_quartile:+.2f} to {upper_quartile:+.2f})",
            flush=True,
        )


def _compute_simulated_latency_ms(workload, token_count):
    """Return the simulated GPU's median time to generate `token_count` tokens for a prompt of `workload`."""
    prompts = workload.build_prompts(CLOSED_ROOMS_CELL)
    return median(compute_idle_latency_seconds(prompt["user"], token_count) * 1000 for prompt in prompts)


def measure_timing_accuracy(options, directory):
    """Compare the clients on the simulated GPU and on the real server of `options`, with files in `directory`."""
    sample_count = options.samples or _DEFAULT_SAMPLE_COUNT
    workload = create_english_workload(
        options.datasets, directory / "data", [CLOSED_ROOMS_CELL], sample_count, options.max_tokens
    )
    title = "Timing accuracy on a fake server"
    _compare_clients(title, directory / "fake", FakeServer("gpu"), workload, options.rounds)
    ttft_ms = _compute_simulated_latency_ms(workload, 1)
    e2e_ms = _compute_simulated_latency_ms(workload, min(REPLY_TOKEN_COUNTS["closed"], workload.max_tokens))
    print(f"simulated latency: TTFT {ttft_ms:.2f} ms, e2e {e2e_ms:.2f} ms", flush=True)

    server = create_real_server(options, directory, workload)
    title = f"Timing accuracy with SmolLM2-{options.model} on {options.server}"
    _compare_clients(title, directory / "real", server, workload, options.rounds)
    return True
