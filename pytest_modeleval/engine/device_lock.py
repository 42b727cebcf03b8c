"""File locks that keep other workers and runs off a device while a model is on it, and so during timed requests.

There is one lock for each host, and one for each of its devices: a GPU or an endpoint.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from pytest_modeleval.backends.embedders import OLLAMA_PREFIX, get_embedder_endpoint
from pytest_modeleval.backends.ollama.server import parse_ollama_host
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ConfigurationError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.urls import get_url_origin, is_loopback
from pytest_modeleval.system.gpu import CUDA_VISIBLE_DEVICES, list_visible_gpus
from pytest_modeleval.system.locks import try_acquire_lock
from pytest_modeleval.system.processes import find_server_pid, read_process_environment
from pytest_modeleval.system.progress import Progress

_SERVER_PROGRAMS = ("ollama", "llama-server")
_POLL_INTERVAL_SECONDS = 0.05
# A worker holds the host's lock briefly while it acquires a device's. Such a short wait is not reported.
LOCK_MESSAGE_DELAY_SECONDS = 0.1


@contextlib.contextmanager
def acquire_device_lock(
    candidate: Candidate, is_managed: bool, settings: Settings, progress: Progress
) -> Iterator[None]:
    """Lock the devices that the server of `candidate` may use. `is_managed` is whether this process starts the server.

    Hold the lock from the download of the model to its unload.
    """
    uses_ollama_host = candidate.backend == "ollama" and not (is_managed or candidate.endpoint)
    url = _get_ollama_host_url() if uses_ollama_host else candidate.endpoint
    host = "local" if not url or is_loopback(url) else compute_hash(urlsplit(url).hostname)
    devices = _list_devices(candidate, is_managed, settings)
    message = f"{candidate.name} waits for another run or worker to release the device"
    if uses_ollama_host and settings.gpu:
        message += "; with --modeleval-managed each worker starts a server on a GPU of its own"
    with contextlib.ExitStack() as locks:
        failed_attempts = _lock_devices(host, devices, locks) if devices else _lock_host(host, locks)
        message_time = time.monotonic() + LOCK_MESSAGE_DELAY_SECONDS
        with contextlib.ExitStack() as progress_step:
            is_message_shown = False
            for _ in failed_attempts:
                if not is_message_shown and time.monotonic() > message_time:
                    progress_step.enter_context(progress.show_step(message))
                    is_message_shown = True
                time.sleep(_POLL_INTERVAL_SECONDS)
        yield


def require_separate_embedder(settings: Settings) -> None:
    """Raise a `ConfigurationError` if the embedder is on another worker's endpoint, which this worker does not lock."""
    uses_own_endpoint = settings.backend in (None, "ollama") and not settings.embed_endpoint
    if len(settings.endpoints) < 2 or uses_own_endpoint or not settings.embed_model.startswith(OLLAMA_PREFIX):
        return
    url = settings.embed_endpoint or _get_ollama_host_url()
    if settings.latency_samples and get_url_origin(url) in map(get_url_origin, settings.endpoints):
        raise ConfigurationError(
            f"the embedder at {url} would run during timed requests; give another --modeleval-embed-endpoint"
        )


def _get_ollama_host_url() -> str:
    return parse_ollama_host(os.environ.get("OLLAMA_HOST", ""))


def _list_devices(candidate: Candidate, is_managed: bool, settings: Settings) -> Sequence[str]:
    """Return the devices that the server is known to be restricted to. An empty list means the entire host."""
    if is_managed:
        return [settings.gpu] if settings.gpu and not _may_embed_on_other_gpu(candidate, settings) else []
    url = candidate.endpoint
    if not url or url not in settings.endpoints or len(settings.endpoints) < 2:
        return []
    for program in _SERVER_PROGRAMS:
        if pid := find_server_pid(url, program):
            environment = read_process_environment(pid) or {}
            return list_visible_gpus(environment) if CUDA_VISIBLE_DEVICES in environment else []
    address = urlsplit(url)
    return [f"{address.port or address.scheme}{address.path}"]


def _may_embed_on_other_gpu(candidate: Candidate, settings: Settings) -> bool:
    """Return whether an Ollama embedder may run on another worker's GPU."""
    url = get_embedder_endpoint(settings)
    may_be_local = is_loopback(url) if url else candidate.backend != "ollama"
    return settings.embed_model.startswith(OLLAMA_PREFIX) and may_be_local


# These two generators yield after each failed attempt. No process waits while it holds a device, so none deadlocks.


def _lock_host(host: str, locks: contextlib.ExitStack) -> Iterator[None]:
    """No device can be locked while the host's lock is held, so each device only needs to be free once."""
    while not _try_acquire_all([host], locks):
        yield
    for device_path in list(get_cache_directory("devices").glob(f"{host}-*.lock")):
        with contextlib.ExitStack() as temporary_lock:
            while not _try_acquire_all([device_path.stem], temporary_lock):
                yield


def _lock_devices(host: str, devices: Sequence[str], locks: contextlib.ExitStack) -> Iterator[None]:
    lock_names = [f"{host}-{compute_hash(device)}" for device in devices]
    while True:
        with contextlib.ExitStack() as temporary_lock:
            if _try_acquire_all([host], temporary_lock) and _try_acquire_all(lock_names, locks):
                return
        yield


def _try_acquire_all(lock_names: Sequence[str], locks: contextlib.ExitStack) -> bool:
    """Acquire all of `lock_names` and add them to `locks`, or acquire none and return False."""
    with contextlib.ExitStack() as acquired_locks:
        if not all(try_acquire_lock(get_cache_directory("devices") / name, acquired_locks) for name in lock_names):
            return False
        locks.push(acquired_locks.pop_all())
    return True
