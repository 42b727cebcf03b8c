"""The fake and real model servers. Each run of a harness starts a new instance, with no model loaded."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

lazy from huggingface_hub import snapshot_download

from pytest_modeleval.backends.servers.install import find_program
from pytest_modeleval.backends.servers.managed import ManagedServer
from pytest_modeleval.backends.servers.ollama_client import OllamaClient
from pytest_modeleval.backends.weights.importable import is_model_file
from pytest_modeleval.backends.weights.resolve import resolve_weights
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.system.progress import Progress

from . import BENCHMARKS_DIRECTORY
from .counting_proxy import start_counting_proxy
from .workload import EMBED_MODEL, NUM_CTX, SAMPLING

#: Has SAMPLING and NUM_CTX as model parameters, because Ollama's OpenAI API accepts no repeat penalty or context size.
MODEL_TAG = "model:sampled"
#: Has the server's default sampling and a token limit, for a harness that sends no `max_tokens`.
TOKEN_LIMITED_TAG = "model:capped"
EMBEDDER_TAG = "minilm:latest"
_SETTINGS = Settings(candidates="unused", datasets="unused", embed_model=EMBED_MODEL)
_TIMEOUT_SECONDS = 120


@dataclass
class ServerInstance:
    """A running server."""

    url: str
    embed_url: str | None
    #: Returns `CountingServer.statistics`.
    get_statistics: Callable[[], dict]
    #: Set after a real server has stopped. It remains 0 for a fake server.
    start_and_stop_seconds: float = 0


@contextlib.contextmanager
def _run_server(build_launch, health_path="/api/version"):
    """Run a ManagedServer with `build_launch` and `health_path` within the context, and yield its HTTP client."""
    server = ManagedServer(build_launch, health_path, _TIMEOUT_SECONDS, gpu_uuid=None)
    try:
        yield server.http
    finally:
        server.stop()


class FakeServer:
    """A fake Ollama with `model_count` models. `device_name` is "instant" or "gpu"."""

    backend = "ollama"
    is_real = False

    def __init__(self, device_name, model_count=1):
        self._device_name = device_name
        self._tags = [MODEL_TAG, *(f"model-{index}:sampled" for index in range(1, model_count))]
        self.candidates = [{"tag": tag} for tag in self._tags]

    @contextlib.contextmanager
    def start(self, **_):
        """Run the server within the context, and yield its instance. The options of `RealServer.start` are ignored."""

        def build_launch(port):
            arguments = [str(port), self._device_name, *self._tags, TOKEN_LIMITED_TAG, EMBEDDER_TAG]
            command = [sys.executable, "-m", "comparison.fake_server", *arguments]
            return command, {"PYTHONPATH": str(BENCHMARKS_DIRECTORY)}

        with _run_server(build_launch) as http:
            yield ServerInstance(http.url, http.url, lambda: http.request_json("/statistics"))


class RealServer:
    """SmolLM2 of `model_size` at q8_0, on the same build of `backend` that a managed server uses.

    `model_store` is a new directory for Ollama's models. `max_tokens` applies to requests that set no limit.
    """

    is_real = True

    def __init__(self, backend, model_size, model_store, max_tokens):
        self.backend = backend
        self.model_store = model_store
        self._max_tokens = max_tokens
        source = f"hf://HuggingFaceTB/SmolLM2-{model_size}-Instruct"
        candidate_keys = {"tag": "smollm2", "source": source, "quantization": "q8_0"}
        self.candidates = [candidate_keys | {"backend": backend}]
        self._progress = Progress(sys.stderr)
        candidate = Candidate(name="smollm2", **candidate_keys)
        self._weights_path = resolve_weights(
            candidate, allows_download=True, settings=_SETTINGS, progress=self._progress
        )
        self._create_model_store()

    def _create_model_store(self):
        """Create the model store with the embedder, and with the model's tags if the backend is Ollama."""
        self.model_store.mkdir()
        with self._run_ollama(slot_count=1) as http:
            client = OllamaClient(http)
            client.create_model(EMBEDDER_TAG, _prepare_embedder_files(self.model_store))
            if self.backend != "ollama":
                return
            client.create_model("model", {"model.gguf": self._weights_path})
            parameters_by_tag = {
                MODEL_TAG: SAMPLING | {"num_ctx": NUM_CTX},
                TOKEN_LIMITED_TAG: {"num_predict": self._max_tokens},
            }
            for tag, parameters in parameters_by_tag.items():
                body = {"model": tag, "from": "model", "parameters": parameters, "stream": False}
                http.request_json("/api/create", body)

    def _run_ollama(self, slot_count):
        """Return a context manager that runs Ollama with `slot_count` slots."""
        command = [find_program("ollama", _SETTINGS, self._progress), "serve"]
        variables = {
            "OLLAMA_MODELS": str(self.model_store),
            "OLLAMA_NUM_PARALLEL": str(slot_count),
            "OLLAMA_NOPRUNE": "1",
            "OLLAMA_NO_CLOUD": "1",
        }
        return _run_server(lambda port: (command, variables | {"OLLAMA_HOST": f"127.0.0.1:{port}"}))

    def _run_llama_server(self, slot_count):
        """Return a context manager that runs llama-server with `slot_count` slots."""
        command = [
            find_program("llama-server", _SETTINGS, self._progress),
            *("-m", str(self._weights_path), "--alias", MODEL_TAG),
            *("-np", str(slot_count), "-c", str(slot_count * NUM_CTX), "-n", str(self._max_tokens)),
            *("-ngl", "all", "--fit", "off", "--cache-ram", "0", "--offline", "--host", "127.0.0.1"),
        ]
        return _run_server(lambda port: ([*command, "--port", str(port)], {}), "/health")

    @contextlib.contextmanager
    def start(self, slot_count=1, needs_embedder=False, counts_tokens=True):
        """Run the server with `slot_count` slots within the context, and yield its instance.

        `needs_embedder` adds an Ollama for embeddings to llama-server. `counts_tokens` adds the counting proxy.
        """
        with contextlib.ExitStack() as stack:
            start_time = time.perf_counter()
            if self.backend == "ollama":
                url = embed_url = stack.enter_context(self._run_ollama(slot_count)).url
            else:
                url = stack.enter_context(self._run_llama_server(slot_count)).url
                embed_url = stack.enter_context(self._run_ollama(slot_count=1)).url if needs_embedder else None
            start_seconds = time.perf_counter() - start_time
            proxy = start_counting_proxy(url) if counts_tokens else contextlib.nullcontext((url, {}))
            with proxy as (client_url, statistics):
                instance = ServerInstance(client_url, embed_url, lambda: statistics)
                yield instance
            stop_time = time.perf_counter()
        instance.start_and_stop_seconds = start_seconds + time.perf_counter() - stop_time


def _prepare_embedder_files(output_directory):
    """Download the embedder, and return its files by name for an import into Ollama.

    Ollama reads no subdirectory, so copies in `output_directory` move the pooling settings to the top level.
    """
    snapshot = Path(snapshot_download(EMBED_MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]))
    files = {path.name: path for path in snapshot.iterdir() if is_model_file(path.name)}
    config = json.loads((snapshot / "config.json").read_text())
    pooling_config = json.loads((snapshot / "1_Pooling/config.json").read_text())
    modules = json.loads((snapshot / "modules.json").read_text())
    modules[1]["path"] = "."
    for name, content in {"config.json": config | pooling_config, "modules.json": modules}.items():
        files[name] = output_directory / name
        files[name].write_text(json.dumps(content))
    return files
