"""The VRAM columns of a run, on a fake NVML with two GPUs."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from fake_nvml import FOREIGN_PID, FakeNvml
from fake_server import MIB
from server_patches import set_server_pid


@pytest.fixture(scope="module")
def runner_pids():
    """The model's runner and another model's. They are children of this process, which represents the server."""
    command = ["/bin/sh", "-c", "read line", "runner", "--model"]
    with (
        subprocess.Popen([*command, "/blobs/ours"], stdin=subprocess.PIPE) as measured_runner,
        subprocess.Popen([*command, "/blobs/other"], stdin=subprocess.PIPE) as other_runner,
    ):
        yield SimpleNamespace(measured=measured_runner.pid, other=other_runner.pid)


@pytest.fixture
def nvml(monkeypatch, project, server, runner_pids):
    """The model allocates 1000 + 700 MiB in its warm-up, and 300 MiB more during a part of one request."""
    nvml = FakeNvml(monkeypatch)
    set_server_pid(monkeypatch, os.getpid())
    pid = runner_pids.measured

    def allocate_model(_):
        nvml.used_mb[0][pid], nvml.used_mb[1][pid] = 1000, 700
        return "ok"

    def allocate_temporarily(_):
        nvml.used_mb[1][pid] += 300
        nvml.wait_for_poll()
        nvml.used_mb[1][pid] -= 300
        nvml.wait_for_poll()
        return "ok"

    server.script = {"warm-up": allocate_model, "spike": allocate_temporarily}
    server.ps |= {"size": 1600 * MIB, "size_vram": 1600 * MIB}
    project.write_calibration("sample-a", "spike", "sample-z")
    return nvml


def get_vram_columns(run):
    return run.row["vram_resident_mb"], run.row["vram_peak_mb"]


def test_the_peak_counts_only_the_servers_processes_on_both_gpus(project, server, nvml, backend):
    def allocate_in_foreign_process(_):
        nvml.used_mb[0][FOREIGN_PID] += 5000
        nvml.wait_for_poll()
        return "ok"

    server.script["sample-z"] = allocate_in_foreign_process
    run = project.run()
    assert get_vram_columns(run) == ({"ollama": "1600", "llama.cpp": "1700"}[backend], "2000")
    assert (run.extras["vram_peak_method"], run.row["gpu"]) == ("nvml_process", "Card 0 + Card 1")
    assert int(run.row["ram_peak_mb"]) > 0


def test_another_model_on_the_same_ollama_is_not_counted(project, server, nvml, runner_pids):
    nvml.used_mb[0][runner_pids.other] = 4000
    server.loaded.add("small:3b")
    run = project.run()
    assert get_vram_columns(run) == ("1600", "2000")
    assert "the device was shared with small:3b" in run.output


def test_the_fallback_is_recorded_if_nvml_reports_no_memory_per_process(project, nvml):
    nvml.reports_process_memory = False
    run = project.run()
    assert get_vram_columns(run) == ("1600", "2000")
    assert run.extras["vram_peak_method"] == "nvml_device_delta"


def test_the_fallback_is_recorded_if_nvml_lists_only_foreign_pids(project, nvml):
    processes = [SimpleNamespace(pid=FOREIGN_PID, usedGpuMemory=9000 * MIB)]
    nvml.nvmlDeviceGetComputeRunningProcesses = nvml.nvmlDeviceGetGraphicsRunningProcesses = lambda _: processes
    run = project.run()
    assert (get_vram_columns(run), run.extras["vram_peak_method"]) == (("1600", "2000"), "nvml_device_delta")
    assert "NVML reported no VRAM for the server" in run.output


@pytest.mark.parametrize("tag", ["tiny:1b", "small:3b"])
def test_there_is_no_fallback_if_ollama_had_a_model_loaded_before_the_run(project, server, nvml, tag):
    nvml.reports_process_memory = False
    server.loaded.add(tag)
    assert get_vram_columns(project.run()) == ("1600", "")


def test_the_peak_is_unknown_without_nvml(project, nvml):
    nvml.is_installed = False
    run = project.run()
    assert (*get_vram_columns(run), run.row["gpu"], run.row["status"]) == ("1600", "", "", "ok")


def test_the_peak_is_unknown_if_nvml_fails_during_the_cell(project, server, nvml):
    def fail_nvml(_):
        nvml.has_failed = True
        return "ok"

    server.script["sample-a"] = fail_nvml
    assert get_vram_columns(project.run()) == ("1600", "")


def test_a_server_with_no_local_process_gets_no_local_metrics(project, nvml, monkeypatch):
    set_server_pid(monkeypatch, None)
    run = project.run()
    assert (*get_vram_columns(run), run.row["ram_peak_mb"], run.row["gpu"]) == ("1600", "", "", "")


@pytest.mark.parametrize(
    ("vram_mb", "expected_columns", "expected_warning"),
    [(400, ("400", "2000"), "partly on the CPU: 25%"), (0, ("", ""), "ran on the CPU although")],
)
def test_a_model_on_the_cpu_gets_a_warning(project, server, nvml, vram_mb, expected_columns, expected_warning):
    server.ps["size_vram"] = vram_mb * MIB
    run = project.run()
    assert get_vram_columns(run) == expected_columns
    assert expected_warning in run.output
