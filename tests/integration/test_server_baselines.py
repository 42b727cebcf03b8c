"""How the gate handles a server's prompt caches, another build of the server, and another name for the machine."""

import os

import fake_server
import pytest
from fake_server import MIB
from server_patches import set_cpu_name, set_server_pid, trust_reported_weights

CONDA_VERSION, RELEASE_VERSION = "b1-3c585b3", "b9222-9a532ae4b"
#: By the baseline's version: the new version, the gate, the correct samples of 20, the exit status, and the change.
BUILD_CHANGES = {
    CONDA_VERSION: [(RELEASE_VERSION, "drop", 19, 0, "server build"), (RELEASE_VERSION, "drop", 5, 1, "server build")],
    RELEASE_VERSION: [
        (CONDA_VERSION, "drift", 19, 0, "server build"),
        ("b13524-ca6e2e460", "drop", 19, 1, "server version"),
    ],
}


def test_a_baseline_on_an_external_ollama_is_isolated_and_a_cache_effect_is_no_drift(project, server):
    server.emulate_ollama_0_40()
    server.script = {"": lambda _: "no" if server.cached_count > 1 else "yes"}
    project.write_calibration("s1", "s2", "s3")
    baseline_run = project.record_baseline()
    assert baseline_run.get_sample_values("reply") == ["yes"] * 3
    assert baseline_run.get_sample_values("isolated") == [True] * 3
    assert (baseline_run.extras["n_timed"], baseline_run.extras["notes"]) == (3, [])
    run = project.run_gate("--modeleval-fresh")
    assert (run.status, run.extras["gate"]["asked_again"], server.loaded) == (0, 3, set())


def test_a_gate_that_needs_no_recheck_passes_on_a_server_that_cannot_isolate(project, server):
    project.write_calibration("s1")
    project.write_candidates(f"- {{tag: 'tiny:1b', endpoint: '{server.url}'}}")
    project.record_baseline()
    server.emulate_ollama_0_40("mlx")
    assert [project.run_gate("--modeleval-fresh").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("old_version", BUILD_CHANGES)
def test_only_another_build_of_the_same_version_gets_the_paired_test(project, server, monkeypatch, old_version):
    set_server_pid(monkeypatch, os.getpid())
    trust_reported_weights(monkeypatch)
    weights_path = project.write("tiny.gguf", "GGUF\3" + "\0" * 19)
    props = {"model_path": str(weights_path), "build_info": old_version}
    monkeypatch.setattr(fake_server._Handler, "_props", lambda *_: props)
    samples = [f"s{index}" for index in range(20)]
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: llama.cpp, endpoint: '{server.url}'}}")
    project.write_calibration(*samples)
    server.set_correct_samples(*samples)
    project.record_baseline()

    for index, (new_version, gate, correct_count, expected_status, change) in enumerate(BUILD_CHANGES[old_version]):
        props["build_info"] = new_version
        server.set_correct_samples(*samples[:correct_count])
        # The first case also shows that the old build's cached replies are not reused.
        cache_options = ["--modeleval-fresh"] if index else []
        run = project.run_gate(f"--modeleval-gate={gate}", *cache_options)
        assert run.status == expected_status
        assert run.extras["gate"]["changes"] == [f"{change}: {old_version} -> {new_version}"]


def test_a_baseline_from_an_unnamed_mac_gates_as_another_accelerator(project, server, monkeypatch):
    server.ps["size_vram"] = 500 * MIB
    project.write_calibration("s1", "s2", "s3", "s4")
    server.set_correct_samples("s1", "s2", "s3", "s4")
    set_cpu_name(monkeypatch, "arm")
    project.record_baseline()
    set_cpu_name(monkeypatch, "Apple M4 Max")
    assert project.run_gate("--modeleval-gate=drift").status == 0
    server.set_correct_samples("s1", "s2", "s3")
    run = project.run_gate("--modeleval-fresh")
    assert (run.status, run.extras["gate"]["by_test"]) == (0, True)
    assert run.extras["gate"]["changes"] == ["accelerator: the GPU beside arm -> the GPU beside Apple M4 Max"]
