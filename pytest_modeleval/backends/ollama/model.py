"""One model on an Ollama server: loading, isolated requests, runtime state and unloading."""

import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

from pytest_modeleval.backends.base import MULTI_SLOT_MEMORY_WARNING, Model
from pytest_modeleval.backends.ollama.chat import build_chat_body, build_load_body, evict_cached_prompt, stream_chat
from pytest_modeleval.backends.ollama.contention import ContentionMonitor
from pytest_modeleval.backends.ollama.runner import list_model_processes
from pytest_modeleval.backends.ollama.server import OllamaServer
from pytest_modeleval.backends.servers.ollama_client import (
    ModelEntry,
    OllamaClient,
    get_prompt_template,
    get_weights_path,
    lacks_chat_template,
)
from pytest_modeleval.backends.weights.capacity import estimate_max_slots
from pytest_modeleval.backends.weights.gguf_metadata import get_architecture_value
from pytest_modeleval.config.candidates import ModelKey
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import IsolationError, RunError
from pytest_modeleval.core.model_info import ModelIdentity, RequestDeviations, RuntimeState, Weights
from pytest_modeleval.core.model_names import is_cloud_tag, normalize_tag

# Finite, so that an external server frees the memory even if this process is killed.
_KEEP_ALIVE = "10m"
# The prompt that `evict_cached_prompt` sends can share a BOS token and a leading space with a chat prompt.
_MAX_ISOLATED_CACHED_TOKENS = 2


class OllamaModel(Model):
    """The model `tag` on `server`, which serves every candidate with `model_key`.

    `entry` is its entry in /api/tags. `start_server(slot_count=...)` starts a managed server with the same store.
    """

    def __init__(
        self,
        server: OllamaServer,
        model_key: ModelKey,
        tag: str,
        entry: ModelEntry,
        start_server: Callable[..., OllamaServer],
        settings: Settings,
    ) -> None:
        self.is_managed = server.managed_server is not None
        self._server = server
        self._model_key = model_key
        self._tag = tag
        self._entry = entry
        self._start_server = start_server
        self._gpu_uuid = settings.gpu if self.is_managed else None
        # Only a run with a baseline records replies as isolated.
        self._requires_isolation = settings.baseline is not None
        self._runner = server.detect_runner(entry)
        self._is_remote = bool(entry.get("remote_host")) or is_cloud_tag(model_key.tag)
        self._show_response = {} if self._is_remote else server.api.show_model(tag)
        self._contention = ContentionMonitor(tag)
        self._is_cache_empty = False
        self._were_all_prompts_evicted = False
        self._was_restarted = False
        self._was_loaded_by_run = False
        #: Its entry in /api/ps, if it was in memory before `load`.
        self._initial_entry: ModelEntry | None = None
        if model_key.source and lacks_chat_template(self._show_response):
            raise RunError(
                f"Ollama knows no chat template for {model_key.source}, and would drop the system prompt; "
                "use `backend: llama.cpp`"
            )

    @property
    def _api(self) -> OllamaClient:
        return self._server.api

    @property
    def _keep_alive_field(self) -> dict[str, str]:
        """Empty for a model that the user loaded, so that its expiry setting does not change."""
        return {"keep_alive": _KEEP_ALIVE} if self._was_loaded_by_run else {}

    @override
    def get_signature(self) -> object:
        """Include the manifest's digest, which covers the template and the model's own parameters."""
        if self._is_remote or not self._entry.get("digest"):
            return None
        template, launch = get_prompt_template(self._show_response), self._server.describe_launch()
        return self._entry["digest"], self._api.get_version(), self._runner.kind, template, launch

    @override
    def load(self) -> bool:
        if self._is_remote:
            return False
        loaded_models = self._api.list_loaded_models()
        self._contention.record_initial_models(loaded_models)
        self._initial_entry = loaded_models.get(normalize_tag(self._tag))
        self._was_loaded_by_run = self._is_cache_empty = self._initial_entry is None
        body = build_load_body(self._tag, self._model_key.num_ctx) | self._keep_alive_field
        self._api.http.request_json("/api/chat", body)
        # Measure the wait without a load now: with another client, every later request may include a reload.
        start_time = time.perf_counter()
        self._api.http.request_json("/api/chat", body)
        self._contention.set_reference_wait(time.perf_counter() - start_time)
        return not loaded_models  # another model may be unloaded at any time

    @override
    def get_weights(self) -> Weights | None:
        if self._is_remote or not self._entry.get("size"):
            return None
        details = self._show_response.get("details") or {}
        if details.get("format") == "safetensors":  # its metadata lacks the attention head length
            return Weights(self._entry["size"], {})
        # Only a verbose response has the per-layer arrays. For Gemma 3n one holds -inf, and the response is empty.
        is_gemma3n = details.get("family") == "gemma3n"
        response = self._show_response if is_gemma3n else self._api.show_model(self._tag, verbose=True)
        return Weights(self._entry["size"], response.get("model_info") or {})

    @override
    def get_identity(self) -> ModelIdentity:
        return ModelIdentity(
            tag=self._tag,
            url=self._api.http.url,
            digest=self._entry.get("digest"),
            server_version=self._api.get_version(),
            cloud=self._is_remote or self._model_key.is_cloud,
            server_settings=self._server.recorded_variables,
            template=get_prompt_template(self._show_response),
            weights_bytes=None if self._is_remote else self._entry.get("size"),
        )

    @override
    def generate_reply(self, request: Request) -> Reply:
        self._require_supported_think_level(request.think)
        body = build_chat_body(self._tag, self._model_key.num_ctx, request) | self._keep_alive_field
        if request.isolated:
            self._clear_prompt_cache(body)
        self._is_cache_empty = False
        check_cached_count = self._verify_isolation if request.isolated else None
        reply = stream_chat(self._api.http, body, request, self._contention.detect_reload, check_cached_count)
        return _enforce_context_length(reply, self._get_mlx_context_length()) if self._runner.kind == "mlx" else reply

    def _require_supported_think_level(self, think: bool | str) -> None:
        supported_values = (self._show_response.get("thinking") or {}).get("values")
        if isinstance(think, str) and supported_values and think not in supported_values:
            raise RunError(
                f"{self._tag} does not support `think: {think}`, and Ollama would substitute another value; "
                f"use one of: {', '.join(str(value).lower() for value in supported_values)}"
            ).with_redacted_message()

    def _clear_prompt_cache(self, body: Mapping[str, Any]) -> None:
        """Evict one slot's prompt. The other slots and the host cache are cleared only when the runner exits."""
        self._were_all_prompts_evicted = False
        is_empty = self._is_cache_empty
        has_other_caches = self._runner.has_host_cache or (self._runner.slot_count or 1) > 1
        if has_other_caches and not is_empty:
            is_empty = self._api.unload_model(self._tag)
            if not is_empty:
                self._report_isolation_failure("the model could not be unloaded")
        evict_cached_prompt(self._api.http, body)
        self._were_all_prompts_evicted = is_empty or (not has_other_caches and self._runner.slot_count == 1)

    def _verify_isolation(self, cached_count: int) -> None:
        if cached_count > _MAX_ISOLATED_CACHED_TOKENS:
            self._report_isolation_failure(f"{cached_count} prompt tokens came from its cache")

    def _report_isolation_failure(self, cause: str) -> None:
        if self._requires_isolation:
            hint = "set OLLAMA_KV_CACHE_DISK_SIZE=0 for it" if self._runner.has_disk_cache else "stop its other clients"
            raise IsolationError(
                f"a baseline needs isolated requests, but on the Ollama at {self._api.http.url} {cause}; "
                f"{hint}, or use --modeleval-managed"
            ).with_redacted_message()

    def _get_mlx_context_length(self) -> int:
        """Return the limit to enforce. MLX enforces none, and /api/ps shows the `num_ctx` of the loading request."""
        num_ctx = self._model_key.num_ctx
        trained_length = get_architecture_value(self._show_response.get("model_info") or {}, "context_length")
        return int(min(num_ctx, trained_length or num_ctx))

    @override
    def get_deviations(self, request: Request) -> RequestDeviations:
        ignores_typical_p = self._runner.kind == "mlx" and request.sampling.get("typical_p", 1) != 1
        return RequestDeviations(unsent_parameters=["typical_p"] if ignores_typical_p else ())

    @override
    def get_max_slots(self, slot_limit: int) -> int:
        if self._is_remote:
            return slot_limit
        if self._runner.requires_single_slot:
            return 1
        if self.is_managed:
            return estimate_max_slots(self.get_weights(), self.get_runtime_state(), slot_limit)
        # Only unloading clears the other slots, from which a later run's timed prompts could be served.
        return min(slot_limit, self._runner.slot_count or slot_limit) if self._was_loaded_by_run else 1

    @override
    def restart_server(self, slot_count: int) -> None:
        """Load the model on a second server with `slot_count` slots. The first stays running for the next model."""
        if self._is_remote:
            return
        self.unload()
        self._server = self._start_server(slot_count=slot_count)
        self._was_restarted = True
        self._runner = self._server.detect_runner(self._entry)
        self.load()

    @property
    @override
    def unload_clears_cache(self) -> bool:
        return self._was_loaded_by_run and not self._runner.has_disk_cache

    @property
    @override
    def allows_retiming(self) -> bool:
        """Whether a cache hit would be reported, or else the last isolated request left no earlier prompt cached."""
        return self._runner.reports_cached_tokens or (
            self._were_all_prompts_evicted and not self._runner.has_disk_cache
        )

    @property
    @override
    def has_crashed(self) -> bool:
        return self._server.has_crashed

    @override
    def get_contention_warnings(self, has_timed_requests: bool) -> Sequence[str]:
        if not (self._is_remote or self.has_crashed):
            with contextlib.suppress(RunError):
                self._contention.record_loaded_models(self._api.list_loaded_models())
        return self._contention.pop_warnings(has_timed_requests)

    @override
    def get_runtime_state(self) -> RuntimeState:
        if self._is_remote:
            return RuntimeState()
        loaded_models = self._api.list_loaded_models()
        self._contention.record_loaded_models(loaded_models)
        entry = loaded_models.get(normalize_tag(self._tag), {})
        vram_bytes, total_bytes = entry.get("size_vram"), entry.get("size")
        is_partly_on_gpu = vram_bytes and total_bytes and vram_bytes < total_bytes
        notes = []
        num_ctx = entry.get("context_length")
        if self._runner.kind == "mlx":  # it allocates each slot's memory on demand
            num_ctx = self._get_mlx_context_length()
            notes.append("Ollama used its MLX runner; on another platform this tag may select other weights")
        elif (slot_count := self._runner.slot_count or 1) > 1:
            notes.append(MULTI_SLOT_MEMORY_WARNING.format(slot_count))
        if lacks_chat_template(self._show_response):
            notes.append("this tag has no chat template, so the model did not receive the system prompt")
        return RuntimeState(
            num_ctx=num_ctx,
            vram_bytes=vram_bytes or None,
            on_gpu=bool(vram_bytes) if entry else None,
            gpu_fraction=entry["size_vram"] / entry["size"] if is_partly_on_gpu else None,
            gpu=self._gpu_uuid,
            processes=list_model_processes(self._server.pid, get_weights_path(self._show_response), len(loaded_models)),
            notes=notes,
            has_host_cache=self._runner.has_host_cache,
        )

    @override
    def unload(self) -> None:
        if self._was_restarted or self.has_crashed:
            self._server.close()
        elif self._was_loaded_by_run:
            self._api.unload_model(self._tag)
        elif self._initial_entry:
            self._api.restore_model(self._initial_entry)


def _enforce_context_length(reply: Reply, num_ctx: int) -> Reply:
    """Give `reply` the outcome that it would have on a runner that enforces `num_ctx`."""
    prompt_tokens = reply.prompt_tokens or 0
    if prompt_tokens >= num_ctx:
        return Reply(outcome="too_long")
    if prompt_tokens + (reply.output_tokens or 0) > num_ctx:
        return copy.replace(reply.clear_timings(), outcome="out_of_tokens")
    return reply
