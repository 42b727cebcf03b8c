"""Describe the machine that pytest runs on."""

import functools
import os
import platform
import re
import socket
import subprocess
from pathlib import Path
from typing import Any

import psutil

from pytest_modeleval.system import gpu


def describe_host() -> dict[str, Any]:
    """Return the description of this machine that run.json stores."""
    return {
        "name": socket.gethostname(),
        "os": platform.platform(),
        "python": platform.python_version(),
        "cpu": get_cpu_name(),
        "cpu_threads": os.cpu_count(),
        "ram_mb": psutil.virtual_memory().total // gpu.MIB,
        "gpus": gpu.describe_gpus(),
        "gpu_driver": gpu.get_driver_version(),
    }


@functools.cache
def get_cpu_name() -> str:
    """Return the CPU's model name, or its architecture if the system reports no name."""
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE)
    if match:
        return match[1]
    if platform.system() == "Darwin":
        name = _read_command_output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    else:  # on arm64 /proc/cpuinfo has only part numbers, which lscpu decodes for each kind of core
        core_names = re.findall(r"^\s*Model name:\s*(\w.*)$", _read_command_output("lscpu"), re.MULTILINE)
        name = " + ".join(dict.fromkeys(core_names))
    return name or platform.processor() or platform.machine()


def _read_command_output(*command: str) -> str:
    """Return an empty string if `command` is missing or fails."""
    environment = os.environ | {"LC_ALL": "C"}
    try:
        return subprocess.check_output(
            command, env=environment, text=True, stderr=subprocess.DEVNULL, timeout=10
        ).strip()
    except OSError, subprocess.SubprocessError:
        return ""
