"""Find the process of an external server, and inspect a server's command line and environment."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import psutil

from pytest_modeleval.core.urls import is_loopback
from pytest_modeleval.system.gpu import CUDA_VISIBLE_DEVICES

_TUNING_VARIABLE_PATTERN = re.compile(r"(OLLAMA|LLAMA|GGML|OMP|MKL|OPENBLAS|HSA)_|\w+_VISIBLE_DEVICES$")


def get_inherited_environment(gpu_uuid: str | None = None) -> dict[str, str]:
    """Return the environment for a managed server, pinned to `gpu_uuid` if that is set.

    It omits the servers' own variables, which would change a measurement without being recorded.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OLLAMA_", "LLAMA_"))}
    if gpu_uuid:
        environment[CUDA_VISIBLE_DEVICES] = gpu_uuid
    return environment


def filter_listening_sockets(sockets: Iterable[Any], port: int) -> list[Any]:
    """Return those of psutil's `sockets` that listen on `port`."""
    return [socket for socket in sockets if socket.status == psutil.CONN_LISTEN and socket.laddr[1:] == (port,)]


def find_server_pid(url: str, program: str) -> int | None:
    """Return the pid that listens at the loopback `url`, if it runs `program` and is not a tunnel or a proxy."""
    if not is_loopback(url):
        return None
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    inaccessible_pids = []
    for process in psutil.process_iter(["name", "cmdline"]):
        if _is_server(process.info["name"] or "", process.info["cmdline"] or [], program):
            try:  # per process, because macOS lists all connections only for root
                if filter_listening_sockets(process.net_connections("tcp"), port):
                    return process.pid
            except psutil.AccessDenied:  # another user's, such as a system service
                inaccessible_pids.append(process.pid)
            except psutil.NoSuchProcess:
                continue
    return inaccessible_pids[0] if len(inaccessible_pids) == 1 and _has_inaccessible_listener(port) else None


def _is_server(process_name: str, command: Sequence[str], program: str) -> bool:
    name = process_name.lower().removesuffix(".exe")
    if program == "ollama":
        return name == "ollama" and not {"serve", "start"}.isdisjoint(command)
    return name == program or (name == "llama" and not {"serve", "server"}.isdisjoint(command[1:2]))


def _has_inaccessible_listener(port: int) -> bool:
    """Return whether only another user's process listens on `port`."""
    try:
        return {socket.pid for socket in filter_listening_sockets(psutil.net_connections("tcp"), port)} == {None}
    except psutil.AccessDenied:
        return False


def get_executable(pid: int | None) -> str | None:
    """Return the path of the program that process `pid` runs, or None if it cannot be read."""
    try:
        return psutil.Process(pid).exe() if pid else None
    except psutil.Error:
        return None


def read_process_environment(pid: int | None) -> dict[str, str] | None:
    """Return the environment of process `pid`, or None if it does not exist or belongs to another user."""
    try:
        return psutil.Process(pid).environ() if pid else None
    except psutil.Error:
        return None


def select_tuning_variables(variables: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the `variables` that can change a server's numerical results, sorted by name."""
    return sorted((name, value) for name, value in variables.items() if _TUNING_VARIABLE_PATTERN.match(name))


def describe_process_launch(pid: int | None) -> object:
    """Return the command and the tuning variables of process `pid`, or its start time if those cannot be read."""
    with contextlib.suppress(psutil.Error):
        if pid:
            process, variables = psutil.Process(pid), read_process_environment(pid)
            return (
                process.create_time() if variables is None else [process.cmdline(), select_tuning_variables(variables)]
            )
    return None


def list_process_tree(pid: int | None) -> list[psutil.Process]:
    """Return process `pid` and its descendants, or an empty list if they cannot be read."""
    if pid is None:
        return []
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []
