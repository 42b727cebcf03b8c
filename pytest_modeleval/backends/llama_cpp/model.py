"""The requests and the state queries that are the same on a managed and an external llama-server."""

from pathlib import Path
from typing import override

from pytest_modeleval.backends.base import MULTI_SLOT_MEMORY_WARNING, Model
from pytest_modeleval.backends.chat_completions import (
    build_chat_body,
    build_response_format,
    build_template_kwargs,
    reject_tools_with_json,
    stream_chat,
)
from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.llama_properties import get_context_per_slot
from pytest_modeleval.backends.servers.llama_server import get_thread_count
from pytest_modeleval.backends.weights.gguf_metadata import read_metadata
from pytest_modeleval.config.candidates import ModelKey
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.model_info import ModelIdentity, RuntimeState, Weights
from pytest_modeleval.system.file_digests import compute_weights_digest
from pytest_modeleval.system.processes import list_process_tree


class LlamaServerModel(Model):
    """A model on llama-server, which serves every candidate with `model_key`. A subclass sets `_http`."""

    _http: HttpClient
    _pid: int | None = None
    _weights_path: Path | None = None
    _is_on_gpu: bool | None = None
    _gpu_uuid: str | None = None
    _props_path = "/props"

    def __init__(self, model_key: ModelKey) -> None:
        self._model_key = model_key
        self._served_name = model_key.tag

    @property
    @override
    def allows_retiming(self) -> bool:
        """Always true: llama-server reports cached prompt tokens, and a reply from its cache has no timings."""
        return True

    @override
    def get_weights(self) -> Weights | None:
        path = self._weights_path
        return Weights(path.stat().st_size, read_metadata(path)) if path else None

    @override
    def get_identity(self) -> ModelIdentity:
        props = self._http.request_json(self._props_path)
        return ModelIdentity(
            tag=self._served_name,
            url=self._http.url,
            digest=compute_weights_digest(self._weights_path) if self._weights_path else None,
            server_version=props.get("build_info"),
            cloud=self._model_key.is_cloud,
            template=props.get("chat_template"),
            weights_bytes=self._weights_path.stat().st_size if self._weights_path else None,
        )

    @override
    def get_runtime_state(self) -> RuntimeState:
        props = self._http.request_json(self._props_path)
        slot_count = props.get("total_slots", 1)
        processes = list_process_tree(self._pid)
        return RuntimeState(
            num_ctx=get_context_per_slot(props),
            on_gpu=self._is_on_gpu,
            gpu=self._gpu_uuid,
            threads=get_thread_count(processes),
            processes=processes,
            notes=[MULTI_SLOT_MEMORY_WARNING.format(slot_count)] if slot_count > 1 else [],
        )

    @override
    def generate_reply(self, request: Request) -> Reply:
        reject_tools_with_json(request)
        body = build_chat_body(self._served_name, request) | build_template_kwargs(request.think)
        body |= {**request.sampling, "max_tokens": request.max_tokens}
        if request.isolated:
            body["cache_prompt"] = False
        if request.json_mode:
            body |= build_response_format(request)
        # llama-server closes the connection after a stream without announcing it, which would fail the next request.
        return stream_chat(self._http, "/v1/chat/completions", body, request, keep_alive=False)
