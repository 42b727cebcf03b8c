"""Evaluation, baselines and concurrency on managed Ollama and llama-server."""

import json

import pytest
from forced_concurrency import force_concurrency
from real_servers import (
    BACKENDS,
    LONG_PROMPT_TEST,
    SETTINGS,
    SILENT_PROGRESS,
    list_started_processes,
    write_smoke_candidates,
)

from pytest_modeleval.backends.servers.install import find_program, is_conda_build, run_llama_tool
from pytest_modeleval.engine.dispatcher import LatencyEstimator
from pytest_modeleval.engine.loaded_model import LoadedModel


@pytest.mark.usefixtures("embedder_libraries")
def test_all_five_task_modes_run_on_both_servers(project):
    project.write(
        "bench/test_own.py",
        """
        def test_json_mode_constrains_the_reply(model):
            assert not model.chat("What is the capital of France?").text.startswith("{")
            assert model.chat("What is the capital of France?", json_mode=True).text.startswith("{")
        """,
    )
    project.write("bench/test_long.py", LONG_PROMPT_TEST)
    run = project.run("-m", "smoke", "--modeleval-languages=en")
    run.outcome.assert_outcomes(passed=14)
    assert [row["backend"] for row in run.rows] == [backend for backend in BACKENDS for _ in range(5)]
    for row in run.rows:
        assert 0 < float(row["ttft_p50_ms"]) <= float(row["e2e_p50_ms"])
        assert float(row["tps_p50"]) > 0
        assert int(row["ram_peak_mb"]) > 0
        assert len(row["digest"]) == 64
        assert json.loads(row["extras_json"])["n_timed"] == 2
    is_generic = is_conda_build(find_program("llama-server", SETTINGS, SILENT_PROGRESS)) and not run.rows[-1]["gpu"]
    assert "only generic CPU code" in run.output or not is_generic
    tokens = run.get_sample_values("prompt_tokens")
    assert tokens[:10] == tokens[10:]  # both servers saw the same prompts
    assert list_started_processes(project) == []


def test_a_model_repeats_its_baseline_in_any_order_and_another_quantization_is_named(project, weights):
    write_smoke_candidates(project, *BACKENDS, source=weights, max_tokens=16)
    rows = [{"id": city, "label": city} for city in ("Lisbon", "Cusco")]
    gate = "-m", "smoke", "--modeleval-baseline=baseline", "--modeleval-gate=drift", "--modeleval-tolerance=0"
    recorded = []
    for order in (rows[::-1], rows):
        project.write_task("system: Reply in one sentence.\nprompt: 'Describe {id}.'\nscorer: contains", order)
        project.run(*gate, "--modeleval-update-baseline", "--modeleval-latency-samples=0").outcome.assert_outcomes(
            passed=2
        )
        recorded.append([path.read_text() for path in sorted(project.path.glob("baseline/*/*"))])
    assert recorded[0] == recorded[1]
    assert "Gate passed: 2 held" in project.run(*gate).summary

    requantized = project.path / "q4_0.gguf"
    run_llama_tool("llama-quantize", ["--allow-requantize", weights, requantized, "q4_0"], SETTINGS, SILENT_PROGRESS)
    write_smoke_candidates(project, *BACKENDS, source=requantized, max_tokens=16)
    for row in project.run(*gate, "--modeleval-samples=1").rows:
        assert json.loads(row["extras_json"])["gate"]["changes"][0].startswith("weights digest: ")


@pytest.mark.parametrize("backend", BACKENDS)
def test_untimed_samples_fill_slots_the_gate_passes_and_a_rerun_loads_nothing(project, monkeypatch, capfd, backend):
    write_smoke_candidates(project, backend, max_tokens=16)
    project.write_task(
        "prompt: 'Count from {start} upwards.'\nscorer: contains", [{"start": n, "label": "9"} for n in range(6)]
    )
    gate = "-m", "smoke", "--modeleval-samples=6", "--modeleval-baseline=baseline", "--modeleval-gate=drift"
    project.run(*gate, "--modeleval-update-baseline", "--modeleval-latency-samples=0")
    force_concurrency(monkeypatch)
    monkeypatch.setattr(LatencyEstimator, "is_decode_bound", True)
    first = project.run(*gate, "--modeleval-tolerance=0", "--modeleval-latency-samples=2", "--modeleval-fresh")
    assert "Gate passed: 1 held" in first.summary
    progress_output = first.output + capfd.readouterr().err
    assert "continues with up to 4 concurrent requests" in progress_output
    assert "one request at a time" not in progress_output
    assert [sample["out_of_turn"] or sample["isolated"] for sample in first.samples][2:] == [True] * 4
    assert (first.extras["n_timed"], first.extras["settings"]["num_ctx"]) == (2, 4096)
    assert int(first.row["ram_peak_mb"]) < 600  # four contexts alone take 360

    monkeypatch.delattr(LoadedModel, "__init__")  # so that a load fails
    rerun = project.run(*gate, "--modeleval-latency-samples=0")
    assert (rerun.status, rerun.get_sample_values("reply"), rerun.extras["n_reused"]) == (
        0,
        first.get_sample_values("reply"),
        6,
    )
    assert list_started_processes(project) == []
