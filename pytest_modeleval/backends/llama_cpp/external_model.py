"""A model on a llama-server that the user started, with one model or in router mode."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, override

import psutil

from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.llama_cpp.model import LlamaServerModel
from pytest_modeleval.backends.llama_properties import get_props_path
from pytest_modeleval.backends.weights.split import is_split
from pytest_modeleval.config.candidates import ModelKey
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.model_names import normalize_served_name
from pytest_modeleval.system.file_digests import compute_weights_digest
from pytest_modeleval.system.processes import describe_process_launch, find_server_pid

_START_TIME_RESOLUTION_SECONDS = 1  # of a process
_SIGNATURE_PROPS = ("build_info", "chat_template", "default_generation_settings")


class ExternalServerModel(LlamaServerModel):
    """The only model of the server that `http` connects to. Raises RunError if it does not match `model_key`."""

    def __init__(self, model_key: ModelKey, http: HttpClient) -> None:
        super().__init__(model_key)
        self._http = http
        self._props: dict[str, Any] = {}
        self._select_model()

    def _select_model(self) -> None:
        """Check the name of the served model, because llama-server accepts any name in a request."""
        self._props = self._http.request_json("/props")
        model_path = str(self._props.get("model_path", ""))
        served_names = list(self._list_models())
        if not self._matches_any([model_path, *served_names]):
            raise self._make_wrong_model_error(served_names or [model_path])
        self._attach_process(find_server_pid(self._http.url, "llama-server"))

    def _list_models(self) -> dict[str, dict[str, Any]]:
        return {entry["id"]: entry for entry in self._http.request_json("/v1/models").get("data", ())}

    def _matches_any(self, served_names: Iterable[str]) -> bool:
        expected_names = {normalize_served_name(name) for name in (self._model_key.tag, self._model_key.source) if name}
        return not expected_names.isdisjoint(map(normalize_served_name, served_names))

    def _make_wrong_model_error(self, served_names: Sequence[str]) -> RunError:
        tag = self._model_key.tag
        return RunError(
            f"{self._http.url} serves {', '.join(served_names) or 'no model'}, not {tag}; "
            f"use that name as the tag, or start llama-server with --alias {tag}"
        )

    def _attach_process(self, pid: int | None) -> None:
        """Record `pid` as the model's process, and its weights if they are one file that it has loaded."""
        path = Path(str(self._props.get("model_path", "")))
        self._pid = pid
        if pid and not path.is_absolute():
            with contextlib.suppress(psutil.Error):
                path = psutil.Process(pid).cwd() / path
        self._weights_path = path if pid and not is_split(path.name) and _is_loaded_file(path, pid) else None

    @override
    def get_signature(self) -> object:
        if not self._weights_path:
            return None
        props = [self._props.get(key) for key in _SIGNATURE_PROPS]
        # Its flags name files, such as an adapter, whose content can differ at its next start.
        start_time = psutil.Process(self._pid).create_time()
        return compute_weights_digest(self._weights_path), props, describe_process_launch(self._pid), start_time

    @override
    def load(self) -> bool:
        return False

    @override
    def get_max_slots(self, slot_limit: int) -> int:
        return min(slot_limit, int(self._props.get("total_slots", 1)))

    @override
    def unload(self) -> None:
        self._http.close()


class RouterModel(ExternalServerModel):
    """One model of an external llama-server in router mode, which starts a child server for each model on demand."""

    _was_loaded_by_run = False

    @override
    def _select_model(self) -> None:
        """Select the one model with the tag as a name, or else the one whose normalized name matches."""
        names_by_id = {name: [name, *(entry.get("aliases") or ())] for name, entry in self._list_models().items()}
        matches = [model_id for model_id, names in names_by_id.items() if self._model_key.tag in names]
        matches = matches or [model_id for model_id, names in names_by_id.items() if self._matches_any(names)]
        if len(matches) != 1:
            raise self._make_wrong_model_error(list(names_by_id))
        (self._served_name,) = matches
        self._props_path = get_props_path(self._served_name)

    def _get_status(self) -> dict[str, Any]:
        return self._list_models().get(self._served_name, {}).get("status") or {}

    @override
    def get_signature(self) -> object:
        """Return None for a model that is not loaded: only its child server reports the weights and the template."""
        if self._get_status().get("value") != "loaded":
            return None
        self.load()
        return super().get_signature()

    @override
    def load(self) -> bool:
        self._was_loaded_by_run |= self._get_status().get("value") == "unloaded"
        self._props = self._http.request_json(self._props_path)  # the router loads the model for this request
        self._attach_process(self._find_child_pid())
        return False

    def _find_child_pid(self) -> int | None:
        port_match = re.search(r" --port (\d+)", " ".join(self._get_status().get("args") or ()))
        is_local = find_server_pid(self._http.url, "llama-server")
        return find_server_pid(f"http://127.0.0.1:{port_match[1]}", "llama-server") if is_local and port_match else None

    @override
    def unload(self) -> None:
        if self._was_loaded_by_run:
            self._was_loaded_by_run = False
            with contextlib.suppress(RunError):
                self._http.request_json_once("/models/unload", {"model": self._served_name})
        super().unload()


def _is_loaded_file(path: Path, pid: int) -> bool:
    """Return whether `path` is readable and older than process `pid`, which does not reload a replaced file."""
    try:
        change_time = max(path.stat().st_ctime, path.lstat().st_ctime)
        is_older = change_time <= psutil.Process(pid).create_time() + _START_TIME_RESOLUTION_SECONDS
    except OSError, psutil.Error:
        return False
    return path.is_absolute() and os.access(path, os.R_OK) and is_older
