"""Finding the server's process, the CPU's name and the GPUs, on simulated platforms."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest
from fake_server import MIB

from pytest_modeleval.backends.weights.capacity import estimate_max_slots
from pytest_modeleval.core.model_info import RuntimeState, Weights
from pytest_modeleval.system import gpu, host
from pytest_modeleval.system.processes import find_server_pid

LIST_DEVICES = gpu._list_devices.__wrapped__
PORT = 1234  # no connection is made to it


def make_listener(port, pid=None):
    return SimpleNamespace(status=psutil.CONN_LISTEN, laddr=("127.0.0.1", port), pid=pid)


def deny_access(*_):
    raise psutil.AccessDenied


def set_processes(monkeypatch, *processes):
    """Each process is a command and its port, which is None for another user's process. Pids start at 1."""
    fakes = [
        SimpleNamespace(
            pid=pid,
            info={"name": command.split()[0], "cmdline": command.split()},
            net_connections=(lambda _, port=port: [make_listener(port)]) if port else deny_access,
        )
        for pid, (command, port) in enumerate(processes, start=1)
    ]
    monkeypatch.setattr(psutil, "process_iter", lambda _: fakes)


@pytest.mark.parametrize(
    ("program", "processes", "expected_pid"),
    [
        ("ollama", [("Ollama hidden", 1), ("ollama serve", 2), ("ollama serve", PORT)], 3),
        ("ollama", [("ollama.exe serve", PORT)], 1),
        ("ollama", [("ollama start", PORT)], 1),
        ("ollama", [("ssh -L", PORT), ("ollama serve", None)], None),
        ("llama-server", [("llama-server -m child", 1), ("llama-server --models-dir x", PORT)], 2),
        ("llama-server", [("llama-server.exe", PORT)], 1),
        ("llama-server", [("llama serve", PORT)], 1),
        ("llama-server", [("llama cli serve", PORT)], None),
    ],
)
def test_the_server_is_found_without_system_wide_connections(monkeypatch, program, processes, expected_pid):
    monkeypatch.setattr(psutil, "net_connections", deny_access)
    set_processes(monkeypatch, *processes)
    assert find_server_pid(f"http://127.0.0.1:{PORT}", program) == expected_pid


@pytest.mark.parametrize(("port", "expected_pid"), [(None, 1), (PORT + 1, None)])
def test_another_users_listener_is_attributed_only_to_another_users_server(monkeypatch, port, expected_pid):
    monkeypatch.setattr(psutil, "net_connections", lambda _: [make_listener(PORT)])
    set_processes(monkeypatch, ("ollama serve", port))
    assert find_server_pid(f"http://127.0.0.1:{PORT}", "ollama") == expected_pid


@pytest.mark.parametrize(
    ("system", "outputs", "expected_name"),
    [
        ("Darwin", {"/usr/sbin/sysctl": "Apple M4 Max\n"}, "Apple M4 Max"),
        ("Linux", {"lscpu": "  Model name:  Cortex-A55\n  Model name:  Cortex-A76\n"}, "Cortex-A55 + Cortex-A76"),
        ("Linux", {"lscpu": "Model name: -\nModel: 0\n"}, "arm"),
        ("Linux", {}, "arm"),
    ],
)
def test_an_arm_cpus_name_is_detected(monkeypatch, tmp_path, system, outputs, expected_name):
    def check_output(command, **_):
        if command[0] not in outputs:
            raise FileNotFoundError
        return outputs[command[0]]

    monkeypatch.setattr(host, "Path", lambda _: tmp_path / "absent")
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.processor", lambda: "arm")
    monkeypatch.setattr("subprocess.check_output", check_output)
    assert host.get_cpu_name.__wrapped__() == expected_name


def make_device(uuid, name="Card", free_mb=1000, error=None, instances=()):
    """`error` is the NVML code with which memory and process queries fail."""
    return SimpleNamespace(uuid=uuid, name=name, free_mb=free_mb, error=error, instances=instances)


@pytest.fixture
def set_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def require_success(error, result):
        if error:
            raise pynvml.NVMLError(error)
        return result

    def set_devices(*devices):
        process = SimpleNamespace(pid=7, usedGpuMemory=100 * MIB)
        functions = {
            "Count": lambda: len(devices),
            "HandleByIndex": lambda index: require_success(
                None if devices[index] else pynvml.NVML_ERROR_GPU_IS_LOST, devices[index]
            ),
            "MaxMigDeviceCount": lambda device: 7 if device.instances else 0,
            "MigDeviceHandleByIndex": lambda device, index: require_success(
                None if index < len(device.instances) else pynvml.NVML_ERROR_NOT_FOUND,
                dict(enumerate(device.instances)).get(index),
            ),
            "UUID": lambda device: device.uuid,
            "Name": lambda device: device.name,
            "MemoryInfo": lambda device: require_success(
                device.error, SimpleNamespace(total=(device.free_mb + 100) * MIB, used=100 * MIB)
            ),
            "ComputeRunningProcesses": lambda device: require_success(device.error, [process]),
            "GraphicsRunningProcesses": lambda _: require_success(pynvml.NVML_ERROR_NOT_SUPPORTED, []),
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(gpu, "_list_devices", LIST_DEVICES)

    return set_devices


def test_a_failing_gpu_does_not_hide_the_others(set_devices):
    set_devices(None, make_device("GPU-a", error=pynvml.NVML_ERROR_UNKNOWN), make_device("GPU-b"))
    assert (gpu.list_gpu_uuids(), len(gpu.describe_gpus())) == (["GPU-a", "GPU-b"], 2)
    assert (gpu.get_process_vram_bytes({7}), gpu.get_used_vram_bytes(None), gpu.get_free_vram_bytes(None)) == (
        100 * MIB,
        100 * MIB,
        1000 * MIB,
    )


def test_mig_instances_replace_their_parent(set_devices):
    instances = [make_device("MIG-a", "Card MIG 1g"), make_device("MIG-b", "Card MIG 2g", free_mb=2000)]
    set_devices(make_device("GPU-a", error=pynvml.NVML_ERROR_NO_PERMISSION, instances=instances))
    assert gpu.list_visible_gpus({"CUDA_VISIBLE_DEVICES": "MIG-b"}) == ["MIG-b"]
    assert (gpu.get_free_vram_bytes("MIG-b"), gpu.get_free_vram_bytes(None)) == (2000 * MIB, 1000 * MIB)
    assert gpu.get_process_vram_bytes({7}, "MIG-b") == 100 * MIB


@pytest.mark.parametrize(
    ("second_name", "cuda_uuids", "expected_mb"), [("Card", ["b"], 1000), ("Fast", ["b"], 8000), ("Fast", None, 1000)]
)
def test_free_memory_is_read_from_the_gpu_with_that_cuda_index(
    set_devices, monkeypatch, second_name, cuda_uuids, expected_mb
):
    set_devices(make_device("GPU-a"), make_device("GPU-b", second_name, free_mb=8000))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(gpu, "query_cuda_uuids", lambda *_: cuda_uuids)
    assert gpu.get_free_vram_bytes(None) == expected_mb * MIB


@pytest.mark.parametrize(
    ("system", "machine", "error", "expected_count"),
    [
        ("Linux", "x86_64", None, 1),
        ("Darwin", "x86_64", None, 1),
        ("Linux", "x86_64", pynvml.NVML_ERROR_NO_PERMISSION, 1),
        ("Darwin", "arm64", None, 8),
        ("Linux", "aarch64", pynvml.NVML_ERROR_NOT_SUPPORTED, 8),
    ],
)
def test_only_unified_memory_is_sized_by_host_ram(set_devices, monkeypatch, system, machine, error, expected_count):
    set_devices(*([make_device("GPU-a", error=error)] if error else []))
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64_000 * MIB))
    assert estimate_max_slots(Weights(1000 * MIB, {}), RuntimeState(num_ctx=4096, on_gpu=True), 8) == expected_count
