"""A model on a llama-server that this process starts and stops."""

import copy
from pathlib import Path
from typing import override

from pytest_modeleval.backends.llama_cpp.model import LlamaServerModel
from pytest_modeleval.backends.servers.install import is_conda_build
from pytest_modeleval.backends.servers.llama_server import (
    build_device_flags,
    describe_build,
    list_gpus,
    start_llama_server,
)
from pytest_modeleval.backends.servers.managed import ManagedServer
from pytest_modeleval.backends.weights.capacity import estimate_max_slots
from pytest_modeleval.config.candidates import ModelKey
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.model_info import RuntimeState
from pytest_modeleval.system.file_digests import compute_weights_digest
from pytest_modeleval.system.processes import get_inherited_environment, select_tuning_variables

_GENERIC_BUILD_WARNING = (
    "llama.cpp's release build was not available, and the conda-forge build has only generic CPU code, so it is slower"
)


class ManagedServerModel(LlamaServerModel):
    """The GGUF at `weights_path`, served by `program` with `num_ctx` tokens per slot."""

    is_managed = True

    def __init__(self, model_key: ModelKey, program: str, weights_path: Path, num_ctx: int, settings: Settings) -> None:
        super().__init__(model_key)
        self._program = program
        self._weights_path: Path = weights_path
        self._num_ctx = num_ctx
        self._settings = settings
        self._gpu_uuid = settings.gpu
        gpu_names = list_gpus(program, self._gpu_uuid)
        self._is_on_gpu = bool(gpu_names)
        self._device_flags = build_device_flags(gpu_names, self._gpu_uuid)
        self._server: ManagedServer | None = None

    @override
    def get_signature(self) -> object:
        variables = select_tuning_variables(get_inherited_environment())
        return compute_weights_digest(self._weights_path), describe_build(self._program), self._is_on_gpu, variables

    @override
    def get_runtime_state(self) -> RuntimeState:
        state = super().get_runtime_state()
        is_generic_build = is_conda_build(self._program) and not self._is_on_gpu
        return copy.replace(state, notes=[*state.notes, _GENERIC_BUILD_WARNING]) if is_generic_build else state

    @override
    def load(self) -> bool:
        self._start_server(1, self._num_ctx)
        return True

    @property
    @override
    def has_crashed(self) -> bool:
        return not self._server or self._server.has_crashed

    @override
    def get_max_slots(self, slot_limit: int) -> int:
        return estimate_max_slots(self.get_weights(), self.get_runtime_state(), slot_limit)

    @override
    def restart_server(self, slot_count: int) -> None:
        num_ctx = self.get_runtime_state().num_ctx or self._num_ctx  # as the server rounded it
        self.unload()
        self._start_server(slot_count, num_ctx)

    def _start_server(self, slot_count: int, num_ctx: int) -> None:
        flags = ("-c", str(slot_count * num_ctx), "-ngl", "all", "--alias", self._served_name, *self._device_flags)
        self._server = start_llama_server(
            self._program, self._weights_path, flags, self._settings.timeout, slot_count, self._gpu_uuid
        )
        self._server.redacts_log = self._settings.has_private_task
        self._http, self._pid = self._server.http, self._server.pid

    @override
    def unload(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None
