"""Real servers that the user started, on each protocol."""

import contextlib
import json

import pytest
from real_servers import (
    LONG_PROMPT_TEST,
    SETTINGS,
    SILENT_PROGRESS,
    wait_until,
)

from pytest_modeleval.backends.ollama.server import start_managed_ollama
from pytest_modeleval.backends.servers.install import find_program
from pytest_modeleval.backends.servers.llama_server import start_llama_server
from pytest_modeleval.backends.servers.managed import ManagedServer
from pytest_modeleval.system.file_digests import compute_weights_digest


def test_an_external_ollama_is_used_and_left_unchanged(project, weights, monkeypatch):
    with contextlib.closing(start_managed_ollama(SETTINGS, SILENT_PROGRESS)) as ollama:
        for tag in ("mine", "measured"):
            ollama.api.create_model(tag, {"model.gguf": weights})
        monkeypatch.setenv("OLLAMA_HOST", ollama.api.http.url)
        monkeypatch.setenv("OLLAMA_MODELS", str(project.path / "empty"))  # a managed server would find nothing
        args = "--modeleval-model=measured", "-k", "[calibration][default][en]", "--modeleval-samples=2"
        run = project.run(*args)
        assert (run.row["status"], int(run.row["ram_peak_mb"]) > 0) == ("ok", True)
        assert (set(ollama.api.list_installed_models()), ollama.api.list_loaded_models()) == (
            {"mine:latest", "measured:latest"},
            {},
        )

        pinned_load = {"model": "measured", "messages": [], "keep_alive": -1, "options": {"num_ctx": 2048}}
        ollama.api.http.request_json("/api/chat", pinned_load)
        before = ollama.api.list_loaded_models()["measured:latest"]
        assert project.run(*args).extras["settings"]["num_ctx"] == 4096
        after = ollama.api.list_loaded_models()["measured:latest"]
        assert (after["context_length"], after["expires_at"][:4]) == (2048, before["expires_at"][:4])


def test_one_llama_server_gives_the_same_replies_on_all_three_protocols(project, weights):
    program = find_program("llama-server", SETTINGS, SILENT_PROGRESS)
    server = start_llama_server(program, weights, ("-c", "2048", "--alias", "m", "--no-cache-prompt"), 120)
    try:
        common = f"tag: m, endpoint: '{server.http.url}', samples: 2, options: {{max_tokens: 16}}"
        backends = ("llama.cpp", "openai-compat", "anthropic")
        project.write_candidates(
            "".join(f"- {{name: {backend}, backend: {backend}, {common}}}\n" for backend in backends)
        )
        project.write("bench/test_own.py", LONG_PROMPT_TEST)
        project.write_calibration("Привет, мир", "Счёт пришёл дважды", language="ru")
        rows = [{"city": city, "label": {"city": city}} for city in ("Lisbon", "Cusco")]
        project.write_task("prompt: 'Describe {city} as JSON.'\nscorer: json_fields\njson_mode: true", rows)
        run = project.run()
        unserved = project.run(
            "--modeleval-model=other",
            "--modeleval-backend=openai-compat",
            f"--modeleval-endpoint={server.http.url}",
            "-k",
            "[calibration][default][ru]",
        )
    finally:
        server.stop()
    run.outcome.assert_outcomes(passed=9)
    native, compatible, messages = (
        [sample["reply"] for sample in run.samples if sample["model_tag"] == backend] for backend in backends
    )
    assert (compatible, messages[:2]) == (native, native[:2])  # the Messages API has no JSON mode
    assert all(float(row["ttft_p50_ms"]) > 0 and float(row["tps_p50"]) > 0 for row in run.rows[1::2])
    assert {json.loads(row["extras_json"])["settings"]["num_ctx"] for row in run.rows} == {2048}
    assert "serves m, not other" in unserved.output


def test_ollama_runs_a_qa_config_and_answers_on_all_three_protocols(project, weights):
    with contextlib.closing(start_managed_ollama(SETTINGS, SILENT_PROGRESS)) as ollama:
        ollama.api.create_model("base", {"model.gguf": weights})
        short_context_model = {"model": "m", "from": "base", "parameters": {"num_ctx": 384}, "stream": False}
        ollama.api.http.request_json("/api/create", short_context_model)
        url = ollama.api.http.url
        questions = [{"input": "谁来了", "context": f"{name}来了。", "answers": name} for name in ("小王", "老李")]
        dataset_path = project.write("questions.jsonl", "".join(json.dumps(row) + "\n" for row in questions))
        project.write(
            "config.toml",
            f'[model]\nbase_url = "{url}/v1"\nmodel_name = "m"\nmax_tokens = 16\n'
            f'[eval]\ndataset_path = "{dataset_path}"\noutput_path = "pred.jsonl"',
        )
        assert "F1 score: " in project.run("--modeleval-qa-config=config.toml", "--modeleval-samples=2").output
        assert len((project.path / "pred.jsonl").read_text().splitlines()) == 2

        project.write_dataset(
            "chinese_qa/dataset.jsonl", [*questions, {"input": "谁", "context": "齉" * 200, "answers": "我"}]
        )
        # On the other protocols Ollama applies this penalty, whatever is sent.
        options = {"ollama": "{repeat_penalty: 1.1}", "openai-compat": "{}", "anthropic": "{}"}
        entries = [
            f"{{name: {backend}, tag: m, backend: {backend}, endpoint: '{url}', options: {backend_options}}}"
            for backend, backend_options in options.items()
        ]
        project.write(
            "candidates.yaml",
            f"defaults: {{num_ctx: 384, options: {{max_tokens: 16}}}}\ncandidates: [{', '.join(entries)}]",
        )
        run = project.run()
    native, compatible, messages = (
        [sample["reply"] for sample in run.samples[start : start + 2]] for start in (0, 3, 6)
    )
    assert native == compatible == messages
    assert run.get_sample_values("outcome")[2::3] == ["too_long"] * 3
    assert ["repeat_penalty" in json.loads(row["extras_json"])["settings"] for row in run.rows] == [True, False, False]


def test_a_router_serves_the_named_model_and_keeps_only_those_that_it_had_loaded(project, weights):
    (project.path / "models").mkdir()
    for name in ("first", "second"):
        (project.path / f"models/{name}.gguf").symlink_to(weights)
    command = [
        find_program("llama-server", SETTINGS, SILENT_PROGRESS),
        "--models-dir",
        "models",
        "--offline",
        "-c",
        "1024",
    ]
    router = ManagedServer(lambda port: ([*command, "-np", "1", "--port", str(port)], {}), "/health", 120, None)

    def get_statuses():
        return [entry["status"]["value"] for entry in router.http.request_json("/v1/models")["data"]]

    try:
        router.http.request_json("/props?model=first")
        backend = f"backend: llama.cpp, endpoint: '{router.http.url}'"
        project.write_candidates("".join(f"- {{tag: {tag}, {backend}}}\n" for tag in ("first", "second", "third")))
        *served, missing = project.run("-k", "[calibration][default][en]", "--modeleval-samples=1").rows
        for row in served:
            assert (row["digest"], json.loads(row["extras_json"])["settings"]["num_ctx"]) == (
                compute_weights_digest(weights),
                1024,
            )
        first_mb, second_mb = (int(row["ram_peak_mb"]) for row in served)
        assert second_mb == pytest.approx(first_mb, rel=0.2)  # not that of both child servers
        assert "serves first, second, not third" in missing["error"]
        wait_until(lambda: get_statuses() == ["loaded", "unloaded"])
    finally:
        router.stop()


def test_an_external_llama_server_is_used_and_left_running(project, weights):
    program = find_program("llama-server", SETTINGS, SILENT_PROGRESS)
    server = start_llama_server(program, weights, ("-c", "4096", "--alias", "on-llama.cpp", "-t", "1"), 120)
    try:
        endpoint = f"--modeleval-endpoint={server.http.url}"
        row = project.run("--modeleval-model=on-llama.cpp", endpoint, "-k", "[calibration][default][en]").row
        assert (row["status"], len(row["digest"]), int(row["ram_peak_mb"]) > 0) == ("ok", 64, True)
        assert json.loads(row["extras_json"])["accelerator"].endswith(", 1 threads")
        assert server.is_running
    finally:
        server.stop()
