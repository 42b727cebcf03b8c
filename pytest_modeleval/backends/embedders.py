"""Converts texts to embedding vectors, with sentence-transformers or with a model on Ollama."""

import contextlib
import io
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.hashing import get_file_stamp
from pytest_modeleval.core.model_names import normalize_tag
from pytest_modeleval.system.huggingface import configure_hub, download_from_hub, find_cached_hub_file, is_corrupt
from pytest_modeleval.system.progress import Progress

if TYPE_CHECKING:
    from pytest_modeleval.backends.ollama.server import OllamaServer

OLLAMA_PREFIX = "ollama:"
# Copies of the same weights for other runtimes.
_UNUSED_DIRECTORIES = ("onnx/", "openvino/", "coreml/")
_UNUSED_SUFFIXES = (".onnx", ".h5", ".ot", ".msgpack", ".gguf")
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


class Embedder:
    """The interface of an embedding model."""

    #: The digest of the weights, if the model's name can later refer to other weights.
    digest: str | None = None
    #: Everything that determines the vector of a text, or None if that is unknown.
    signature: object = None

    def embed_texts(self, texts: list[str]) -> Any:
        """Return one vector for each of `texts`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def keep_loaded(self) -> Iterator[None]:
        """Keep the model in memory inside the context, which covers the scoring of one cell."""
        yield


class LocalEmbedder(Embedder):
    """A sentence-transformers model, loaded on first use. It runs on the CPU, so that it uses no measured VRAM."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._name = settings.embed_model
        self._is_offline = settings.offline
        self._progress = progress
        self._model: Any = None
        self._import_thread: threading.Thread | None = None
        if not _find_model_directory(self._name):
            self._load_model()  # now, so that a failed download is reported before any reply is generated
        if directory := _find_model_directory(self._name):
            file_stamps = [get_file_stamp(path) for path in _list_files(directory)]
            self.signature = file_stamps, version("sentence-transformers")

    def start_background_import(self) -> None:
        """Start importing sentence-transformers in a thread. The import takes most of the load time."""

        def import_library() -> None:
            with contextlib.suppress(Exception):  # `_load_model` repeats the import and raises the error
                import sentence_transformers  # noqa: F401

        if self._import_thread or self._model is not None:
            return
        # transformers imports `kernels`, whose extension module emits DeprecationWarnings on Python 3.15 and fails
        # under `-W error`. It is imported in this thread because catch_warnings is not thread-safe.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), contextlib.suppress(ImportError):
            import_module("kernels")
        self._import_thread = threading.Thread(target=import_library, daemon=True)
        self._import_thread.start()

    def wait_for_import(self) -> None:
        """Block until the background import, if one was started, has finished."""
        if self._import_thread:
            self._import_thread.join()

    @override
    def embed_texts(self, texts: list[str]) -> Any:
        if self._model is None:
            self._load_model()
        return self._model.encode(texts, show_progress_bar=False)

    def _load_model(self) -> None:
        name = self._name
        with self._progress.show_step(f"loading the embedder {name}"):
            # An import that a test timeout interrupts cannot be repeated, so it runs in another thread.
            self.start_background_import()
            self.wait_for_import()
            configure_hub()
            from sentence_transformers import SentenceTransformer

            def load_local_files(name_or_path: str) -> Any:
                with contextlib.redirect_stderr(io.StringIO()):  # hides the library's own progress bar
                    return SentenceTransformer(name_or_path, device="cpu", local_files_only=True)

            repository = _get_repository(name)
            if corrupt_files := _list_corrupt_files(name):
                cause = f"{', '.join(corrupt_files)} is corrupt in the Hugging Face cache"
            else:
                try:
                    self._model = load_local_files(repository)
                    return
                except Exception as error:  # each weights format raises its own exception types
                    cause = str(error)
            if self._is_offline or Path(name).exists():
                raise RunError(f"the embedder {name} cannot be loaded from this machine: {cause}")
            directory = download_from_hub(repository, _select_torch_files, self._progress)
            try:
                self._model = load_local_files(str(directory))
            except Exception as error:
                raise RunError(f"the embedder {name} cannot be loaded: {error}") from None


class OllamaEmbedder(Embedder):
    """An embedding model on Ollama.

    `get_server` is called again for the scoring of each cell, because a managed server may have been restarted.
    """

    def __init__(self, get_server: Callable[[], OllamaServer], settings: Settings, progress: Progress) -> None:
        self._get_server = get_server
        self._client = get_server().api
        self._tag = settings.embed_model.removeprefix(OLLAMA_PREFIX)
        if normalize_tag(self._tag) not in self._client.list_installed_models():
            if settings.offline:
                raise RunError(f"{self._client.describe_missing_model(self._tag)} to use as the embedder")
            get_server().pull_model(self._tag, progress)
        self.digest = self._client.list_installed_models().get(normalize_tag(self._tag), {}).get("digest")
        self.signature = self.digest and (self.digest, self._client.get_version())

    @override
    def embed_texts(self, texts: list[str]) -> Any:
        return self._client.http.request_json("/api/embed", {"model": self._tag, "input": texts}).get("embeddings", [])

    @override
    @contextlib.contextmanager
    def keep_loaded(self) -> Iterator[None]:
        """On exit, unload the model unless it was loaded before, so that it does not affect the next cell's timings."""
        self._client = self._get_server().api
        was_loaded = normalize_tag(self._tag) in self._client.list_loaded_models()
        try:
            yield
        finally:
            if not was_loaded:
                self._client.unload_model(self._tag)


def find_missing_embedder(name: str) -> str | None:
    """Return the repository to download for the sentence-transformers model `name`, or None if it is on disk."""
    return None if Path(name).exists() or _find_model_directory(name) else _get_repository(name)


def get_embedder_endpoint(settings: Settings) -> str | None:
    """Return the endpoint that `settings` gives for an embedder on Ollama, or None for the default server."""
    return settings.embed_endpoint or (settings.endpoint if settings.backend in (None, "ollama") else None)


def _get_repository(name: str) -> str:
    return name if "/" in name or Path(name).exists() else f"sentence-transformers/{name}"


def _find_model_directory(name: str) -> Path | None:
    """Return the directory of the model `name`, or None if its weights are missing or a cached file is corrupt."""
    if Path(name).exists():
        return Path(name) if any(Path(name, file_name).exists() for file_name in _WEIGHTS_FILES) else None
    return None if _list_corrupt_files(name) else _find_snapshot(name, _WEIGHTS_FILES)


def _find_snapshot(name: str, file_names: Iterable[str]) -> Path | None:
    """Return the snapshot of the model `name` in the Hugging Face cache, if it contains any of `file_names`."""
    for file_name in file_names:
        if path := find_cached_hub_file(_get_repository(name), file_name):
            return path.parent
    return None


def _list_corrupt_files(name: str) -> list[str]:
    """Return the files of the model `name` that are corrupt in the Hugging Face cache."""
    directory = None if Path(name).exists() else _find_snapshot(name, (*_WEIGHTS_FILES, "config.json", "modules.json"))
    if not directory:
        return []
    file_names = [path.relative_to(directory).as_posix() for path in _list_files(directory)]
    return [file_name for file_name in _select_torch_files(file_names) if is_corrupt(directory / file_name)]


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _select_torch_files(file_names: list[str]) -> list[str]:
    """Return those of `file_names` that PyTorch needs, in download order."""
    unused_suffixes = (
        (*_UNUSED_SUFFIXES, "pytorch_model.bin") if "model.safetensors" in file_names else _UNUSED_SUFFIXES
    )
    selected = (
        name for name in file_names if not (name.startswith(_UNUSED_DIRECTORIES) or name.endswith(unused_suffixes))
    )
    # Weights come last: an interrupted download without the configuration files would load with another pooling mode.
    return sorted(selected, key=lambda name: (name.endswith((".safetensors", ".bin")), name in _WEIGHTS_FILES))
