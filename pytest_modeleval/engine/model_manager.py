"""Owns one process's backends, its device lock, its embedder and its one loaded model."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from pytest_modeleval.backends.base import Backend, Model
from pytest_modeleval.backends.embedders import (
    OLLAMA_PREFIX,
    Embedder,
    LocalEmbedder,
    OllamaEmbedder,
    get_embedder_endpoint,
)
from pytest_modeleval.backends.ollama.backend import Ollama
from pytest_modeleval.config.candidates import Candidate, ModelKey
from pytest_modeleval.config.permissions import Permission, PermissionResolver
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import Failure, ModelevalError, RunError
from pytest_modeleval.core.model_info import Weights
from pytest_modeleval.engine.device_lock import acquire_device_lock
from pytest_modeleval.engine.hardware import describe_hardware
from pytest_modeleval.engine.loaded_model import LoadedModel
from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.storage.response_cache import (
    ModelInfo,
    compute_model_cache_key,
    load_model_info,
    save_model_info,
)
from pytest_modeleval.system.progress import Progress


@dataclass(slots=True, kw_only=True)
class _OpenModel:
    """The model for which this process holds the device lock."""

    key: ModelKey
    model: Model
    #: The candidates that have passed the backend's checks, such as the cloud permission and the `think` value.
    checked_candidates: set[tuple[Candidate, Permission]]
    loaded: tuple[LoadedModel, ModelInfo] | None = None


class ModelManager:
    """Keeps one model in memory at a time. Candidates with equal model keys share the load.

    A failure to fetch or load a model is repeated to later callers without a new attempt. A model that has loaded
    before gets one more attempt.
    """

    def __init__(
        self,
        settings: Settings,
        backend_types: Mapping[str, type[Backend]],
        permissions: PermissionResolver,
        cache: Cache,
        progress: Progress,
    ) -> None:
        self._settings = settings
        self._backend_types = backend_types
        self._permissions = permissions
        self._cache = cache
        self._progress = progress
        self._backends: dict[str, Backend] = {}
        self._current: _OpenModel | None = None
        #: Unloads the current model and releases the device lock.
        self._cleanup = contextlib.ExitStack()
        # Both by scope: a (candidate, permission) pair for fetching, and a model key for loading.
        self._failures: dict[Hashable, Failure] = {}
        self._retryable_scopes: set[Hashable] = set()
        self._judge_failure: Failure | None = None
        self._local_embedder: LocalEmbedder | None = None
        self._embedder_failure: Failure | None = None

    @property
    def has_crashed(self) -> bool:
        """Whether the managed server of the loaded model has exited or timed out."""
        return bool(self._current and self._current.loaded and self._current.model.has_crashed)

    def open_model(self, candidate: Candidate) -> ModelInfo | None:
        """Acquire the device lock and fetch `candidate` without loading it. Return its last known `ModelInfo`."""
        permission = self._permissions(candidate)
        with self._track_failure(candidate, permission, scope=(candidate, permission)):
            return self._get_last_model_info(candidate, self._open(candidate, permission).model)

    def load_model(self, candidate: Candidate, *, single_slot: bool) -> tuple[LoadedModel, ModelInfo]:
        """Return the loaded `candidate`. `single_slot` requires one slot, and no background work in this process."""
        return self._load(candidate, self._permissions(candidate), single_slot=single_slot)

    def get_weights(self) -> Weights | None:
        """Return the weights of the open model, if they can be read. The model need not be loaded."""
        with contextlib.suppress(RunError, OSError, KeyError):
            return self._current.model.get_weights() if self._current else None
        return None

    def fetch_judge(self, judge: Candidate) -> ModelInfo | None:
        """Fetch `judge` without replacing the current model. Return its last known `ModelInfo`."""
        if self._judge_failure:
            raise self._judge_failure.to_error()
        permission = self._permissions.get_judge_permission(judge)
        with self._track_failure(judge, permission, scope=(judge, permission)):
            if self._current and self._current.key == judge.model_key:
                return self._get_last_model_info(judge, self._open(judge, permission).model)
            model = self._get_backend(judge.backend).open_model(judge, permission)
            try:
                return self._get_last_model_info(judge, model)
            finally:
                model.unload()

    def load_judge(self, judge: Candidate) -> tuple[LoadedModel, ModelInfo]:
        """Return the loaded `judge`, with one slot."""
        if self._judge_failure:
            raise self._judge_failure.to_error()
        return self._load(judge, self._permissions.get_judge_permission(judge), single_slot=True)

    def disable_judge(self, error: RunError) -> None:
        """Make later uses of the judge fail at once with `error`, which they would otherwise meet again."""
        self._judge_failure = Failure.from_error(error, "judge")

    def get_embedder(self, candidate: Candidate) -> Embedder:
        """Return the embedder, after downloading it if necessary. It uses `candidate`'s API key on the same Ollama."""
        settings = self._settings
        if settings.embed_model.startswith(OLLAMA_PREFIX):
            endpoint = get_embedder_endpoint(settings)
            is_same_server = (candidate.backend, candidate.endpoint) == ("ollama", endpoint)
            api_key_env = candidate.api_key_env if is_same_server else None
            ollama = cast(Ollama, self._get_backend("ollama"))
            return OllamaEmbedder(functools.partial(ollama.get_server, endpoint, api_key_env), settings, self._progress)
        if self._embedder_failure:
            raise self._embedder_failure.to_error()
        try:
            self._local_embedder = self._local_embedder or LocalEmbedder(settings, self._progress)
        except ModelevalError as error:
            self._embedder_failure = Failure.from_error(error, "load")
            raise
        return self._local_embedder

    def start_embedder_import(self) -> None:
        """Start importing the local embedder's libraries in a thread, if a cell has requested it."""
        if self._local_embedder:
            self._local_embedder.start_background_import()

    def unload_model(self) -> None:
        """Unload the current model, if any, and release the device lock."""
        self._current = None
        self._cleanup.close()

    def close(self) -> None:
        """Unload the current model and stop all managed servers."""
        with contextlib.ExitStack() as cleanup:
            for backend in self._backends.values():
                cleanup.callback(backend.close)
            self.unload_model()

    def _open(self, candidate: Candidate, permission: Permission) -> _OpenModel:
        backend = self._get_backend(candidate.backend)
        model_key = candidate.model_key
        if not self._current or self._current.key != model_key:
            self.unload_model()
            with contextlib.ExitStack() as cleanup:
                is_managed = backend.is_managed(candidate)
                cleanup.enter_context(acquire_device_lock(candidate, is_managed, self._settings, self._progress))
                model = backend.open_model(candidate, permission)
                cleanup.callback(model.unload)
                self._current = _OpenModel(key=model_key, model=model, checked_candidates={(candidate, permission)})
                self._cleanup = cleanup.pop_all()
        elif (candidate, permission) not in self._current.checked_candidates:
            backend.open_model(candidate, permission).unload()  # never loaded, so the shared model stays in memory
            self._current.checked_candidates.add((candidate, permission))
        return self._current

    def _load(
        self, candidate: Candidate, permission: Permission, *, single_slot: bool
    ) -> tuple[LoadedModel, ModelInfo]:
        if single_slot and self._local_embedder:
            self._local_embedder.wait_for_import()
        if self._current and self._current.loaded:
            loaded_model, _ = self._current.loaded
            if loaded_model.has_crashed or (single_slot and loaded_model.slot_count > 1):
                self.unload_model()
        with self._track_failure(candidate, permission, scope=(candidate, permission)):
            current = self._open(candidate, permission)
        if not current.loaded:
            try:
                with self._track_failure(candidate, permission, scope=current.key):
                    current.loaded = self._load_open_model(candidate, current.model)
            finally:
                if not current.loaded:
                    self.unload_model()
            self._retryable_scopes |= {current.key, *current.checked_candidates}
        return current.loaded

    def _load_open_model(self, candidate: Candidate, model: Model) -> tuple[LoadedModel, ModelInfo]:
        cache_key = self._compute_cache_key(candidate, model)
        loaded_model = LoadedModel(model, self._get_gpu_uuid(model))
        identity = loaded_model.identity
        hardware = describe_hardware(identity, loaded_model.get_runtime_state())
        if cache_key:
            return loaded_model, save_model_info(self._cache, cache_key, identity, hardware)
        return loaded_model, ModelInfo(identity=identity, hardware=hardware)

    def _get_last_model_info(self, candidate: Candidate, model: Model) -> ModelInfo | None:
        if self._current and self._current.model is model and self._current.loaded:
            _, model_info = self._current.loaded
            return model_info
        cache_key = self._compute_cache_key(candidate, model)
        return load_model_info(self._cache, cache_key) if cache_key else None

    def _compute_cache_key(self, candidate: Candidate, model: Model) -> bytes | None:
        signature = model.get_signature()
        return compute_model_cache_key(signature, candidate, self._get_gpu_uuid(model)) if signature else None

    def _get_gpu_uuid(self, model: Model) -> str | None:
        return self._settings.gpu if model.is_managed else None

    def _get_backend(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = self._backend_types[name](self._settings, self._progress)
        return self._backends[name]

    @contextlib.contextmanager
    def _track_failure(self, candidate: Candidate, permission: Permission, scope: Hashable) -> Iterator[None]:
        """Raise an earlier failure of `candidate` or of its model key. Record a new failure under `scope`."""
        if failure := self._failures.get((candidate, permission)) or self._failures.get(candidate.model_key):
            raise failure.to_error()
        try:
            yield
        except ModelevalError as error:
            if scope in self._retryable_scopes:
                self._retryable_scopes.remove(scope)
            else:
                self._failures[scope] = Failure.from_error(error, "load")
            raise
