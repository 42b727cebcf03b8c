"""Start llama-server, and inspect its build and its devices."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from pytest_modeleval.backends.servers.managed import ManagedServer
from pytest_modeleval.system.file_digests import compute_weights_digest
from pytest_modeleval.system.gpu import CUDA_VISIBLE_DEVICES
from pytest_modeleval.system.processes import get_inherited_environment

# The server may not lower a setting to fit the memory, nor keep a second prompt cache in RAM.
_FIXED_FLAGS = ("--fit", "off", "--cache-ram", "0", "--offline", "--host", "127.0.0.1")


def start_llama_server(
    program: str,
    weights_path: Path,
    flags: Sequence[str],
    timeout_seconds: float,
    slot_count: int = 1,
    gpu_uuid: str | None = None,
) -> ManagedServer:
    """Run `program` on `weights_path` with the additional `flags`, pinned to `gpu_uuid` if that is set."""
    command = [program, "-m", str(weights_path), "-np", str(slot_count), *_FIXED_FLAGS, *flags]
    return ManagedServer(lambda port: ([*command, "--port", str(port)], {}), "/health", timeout_seconds, gpu_uuid)


def get_thread_count(processes: Sequence[psutil.Process]) -> int | None:
    """Return the `--threads` value of `processes`. It changes replies on the CPU, and no endpoint reports it."""
    with contextlib.suppress(psutil.Error):
        for process in processes:
            if counts := re.findall(r"\s(?:-t|--threads) (\d+)\b", " ".join(process.cmdline())):
                return int(counts[-1])
    return None


def describe_build(program: str) -> object:
    """Return the version lines and the digest of `program`. Replacing only its libraries changes only the former."""
    process = subprocess.run([program, "--version"], capture_output=True, check=False, errors="replace")
    version_lines = re.findall(r"^(?:version|built).*", process.stdout + process.stderr, re.MULTILINE)
    return version_lines, compute_weights_digest(Path(program))


def list_gpus(program: str, gpu_uuid: str | None) -> list[str]:
    """Return the GPUs that `program` lists, such as CUDA0 and Vulkan0, when it is pinned to `gpu_uuid`.

    A build for the CPU ignores `-ngl`, and lists at most a BLAS device with no memory.
    """
    environment = get_inherited_environment(gpu_uuid)
    command = [program, "--list-devices"]
    listing = subprocess.run(command, capture_output=True, check=False, errors="replace", env=environment).stdout
    return re.findall(r"^\s+(?!CPU|BLAS)(\w+): .*\([1-9]\d* MiB", listing, re.MULTILINE)


def build_device_flags(gpu_names: Sequence[str], gpu_uuid: str | None) -> list[str]:
    """Return flags that keep a server on the visible CUDA devices: CUDA_VISIBLE_DEVICES hides none from Vulkan."""
    cuda_names = [name for name in gpu_names if name.startswith("CUDA")]
    is_restricted = gpu_uuid or CUDA_VISIBLE_DEVICES in os.environ
    return ["--device", ",".join(cuda_names)] if cuda_names and is_restricted else []
