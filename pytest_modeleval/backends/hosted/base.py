"""Base classes of the backends that send requests to an external server and never start one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, override
from urllib.parse import urlsplit

from pytest_modeleval.backends.base import Backend, Model, require_cloud_permission
from pytest_modeleval.backends.chat_completions import reject_tools_with_json
from pytest_modeleval.backends.hosted.parameter_fallback import (
    Encoding,
    ParameterEncodings,
    ParameterFallback,
    ValueFallback,
)
from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.llama_properties import get_context_per_slot, get_props_path
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.model_info import ModelIdentity, RequestDeviations, RuntimeState
from pytest_modeleval.core.model_names import normalize_served_name, normalize_tag
from pytest_modeleval.core.urls import get_url_origin, is_loopback

_CONNECTION_HINT = "Start the server at that address, or correct the endpoint."
_OLLAMA_WARNING = (
    "on this protocol Ollama applies its own repeat penalty, and may truncate a long prompt silently; "
    "`backend: ollama` does neither"
)


def get_required_parameters(request: Request) -> frozenset[str]:
    """Return the parameters of `request` that may not be omitted when the server rejects them."""
    return request.explicit_parameters | ({"max_tokens", "think"} if request.think else {"max_tokens"})


def get_fallback_key(request: Request) -> object:
    """Return a key that is equal for requests whose parameters have the same fallbacks."""
    return request.think, get_required_parameters(request)


def get_json_parameter_name(request: Request) -> str:
    """Return the name of the JSON mode parameter of `request`. It differs by schema: a server can reject only some."""
    return f"json_mode {compute_hash(request.schema)}"


class HostedModel(Model):
    """A model on an external server. A subclass implements one protocol."""

    #: The path of the chat endpoint under the versioned root.
    chat_path: ClassVar[str]
    #: The origin of the service of the protocol's vendor, and the environment variable that holds its API key.
    vendor_origin: ClassVar[str]
    vendor_key_env: ClassVar[str]
    key_header: ClassVar[str] = "Authorization"
    #: The key header if the endpoint has Azure's `?api-version=`.
    azure_key_header: ClassVar[str | None] = None
    headers: ClassVar[Mapping[str, str]] = frozendict()
    nonstandard_parameters: ClassVar[tuple[str, ...]] = ()
    parameters_ignored_by_ollama: ClassVar[tuple[str, ...]] = ()
    #: With `think` off, for a model that rejects the value that disables reasoning.
    think_off_fallback: ClassVar[ValueFallback]

    def __init__(self, candidate: Candidate, timeout_seconds: float) -> None:
        if not candidate.endpoint:
            raise RunError(f"{candidate.name} needs an `endpoint` in candidates.yaml, or --modeleval-endpoint")
        if candidate.source:
            raise RunError(f"{candidate.backend} cannot load a `source`; start the server with it, and remove the key")
        self._tag = candidate.tag
        self._endpoint = candidate.endpoint
        self._is_cloud = candidate.is_cloud
        endpoint, _, query = candidate.endpoint.partition("?")
        root, self._version_path = _split_version(endpoint, self.chat_path)
        self._request_path = self._version_path + self.chat_path + (f"?{query}" if query else "")
        self._is_vendor = get_url_origin(root) == self.vendor_origin
        key_env = candidate.api_key_env or (self.vendor_key_env if self._is_vendor else None)
        key_header = (self.azure_key_header if query else None) or self.key_header
        self._http = HttpClient(root, timeout_seconds, _CONNECTION_HINT, key_env, key_header, self.headers)
        self._fallbacks: dict[object, ParameterFallback] = {}
        self._listed_models: dict[str, dict[str, Any]] = {}
        #: The model name in the latest reply.
        self._served_name = candidate.tag
        #: The model's entry in `/api/tags`. Empty unless the server is Ollama.
        self._ollama_entry: dict[str, Any] = {}

    def build_encodings(self, request: Request) -> ParameterEncodings:
        """Return the encodings that the protocol has for each parameter of `request`."""
        raise NotImplementedError

    def send_request(self, request: Request, parameters: dict[str, Any]) -> Reply:
        """Send `request` once, with the encoded `parameters` in its body."""
        raise NotImplementedError

    def get_schema(self, json_encoding: Encoding) -> object:
        """Return the schema that `json_encoding`, an encoding of the JSON mode parameter, contains, or None."""
        raise NotImplementedError

    def require_forwarding_permission(self, candidate: Candidate, permission: Permission) -> None:
        """Raise unless `permission` allows the cloud service, if any, to which a local Ollama forwards `candidate`."""
        self._ollama_entry = self._find_ollama_entry("/api/tags")
        require_cloud_permission(candidate, self._ollama_entry, permission)

    @override
    def load(self) -> bool:
        listing = self._get_optional_json(f"{self._version_path}/models")
        self._listed_models = _index_entries(listing.get("data"), "id")
        return False

    @override
    def get_identity(self) -> ModelIdentity:
        is_cloud = self._is_cloud or bool(self._ollama_entry.get("remote_host"))
        return ModelIdentity(tag=self._tag, url=self._endpoint, cloud=is_cloud)

    @override
    def generate_reply(self, request: Request) -> Reply:
        if self._is_llama_server:
            reject_tools_with_json(request)
        fallback = self._get_fallback(request)
        encodings = self.build_encodings(request)
        reply = fallback.send_request(encodings, lambda parameters: self.send_request(request, parameters))
        if reply.model:
            self._served_name = reply.model
        self._require_requested_model()
        return reply

    @override
    def get_max_slots(self, slot_limit: int) -> int:
        if self._ollama_entry and not self._ollama_entry.get("remote_host"):
            return 1  # Ollama would cache a prompt in each slot, and reports no cache hit on this protocol
        if self._is_llama_server:
            total_slots: int = self._get_llama_properties().get("total_slots", slot_limit)
            return min(slot_limit, total_slots)
        return slot_limit

    @override
    def get_runtime_state(self) -> RuntimeState:
        num_ctx = (self._find_listed_entry() or {}).get("max_model_len")  # vLLM
        if self._is_llama_server:
            num_ctx = get_context_per_slot(self._get_llama_properties())
        elif self._ollama_entry and (loaded_entry := self._find_ollama_entry("/api/ps")):
            num_ctx = loaded_entry.get("context_length")
        return RuntimeState(num_ctx=num_ctx, is_hardware_unknown=True)

    @override
    def get_deviations(self, request: Request) -> RequestDeviations:
        selected = self._get_fallback(request).select_encodings(self.build_encodings(request))
        unsent_parameters = {*request.sampling, "think", "num_ctx"} - selected.keys()
        extra_settings, notes = {}, []
        for key, effort in selected.get("think", {}).items():
            if key.endswith("effort") and effort != "none" and not request.think:
                unsent_parameters.add("think")
                extra_settings["reasoning_effort"] = effort
        json_encoding = selected.get(get_json_parameter_name(request))
        if request.json_mode and not json_encoding:
            unsent_parameters.add("json_mode")
        elif json_encoding and not self.get_schema(json_encoding):
            extra_settings["json_form"] = "no schema"
            if request.schema:
                notes.append("the server rejected the schema; replies were validated against it locally")
        elif json_encoding and request.schema and self.get_schema(json_encoding) != request.schema:
            extra_settings["json_form"] = "converted schema"
            notes.append("the schema was converted to the server's subset; replies were validated against the original")
        if self._served_name != self._tag:
            extra_settings["served_model"] = self._served_name
            if normalize_served_name(self._tag) not in self._served_name.lower():
                notes.append(f"the server reported the model name {self._served_name}")
        if self._ollama_entry:
            unsent_parameters.update(self.parameters_ignored_by_ollama)
            notes.append(_OLLAMA_WARNING)
        return RequestDeviations(unsent_parameters, extra_settings, notes)

    @override
    def unload(self) -> None:
        self._http.close()

    @property
    def _uses_keep_alive(self) -> bool:
        """Keep-alive saves a TLS handshake. llama-server closes a connection after a stream without announcing it."""
        return self._http.url.startswith("https:") and not self._is_llama_server

    @property
    def _is_llama_server(self) -> bool:
        return any(entry.get("owned_by") == "llamacpp" for entry in self._listed_models.values())

    def _get_fallback(self, request: Request) -> ParameterFallback:
        """Return the fallback state for `request`. A parameter omitted for one candidate can be required by another."""
        key = get_fallback_key(request)
        if fallback := self._fallbacks.get(key):
            return fallback
        value_fallbacks = {} if request.think else {"think": self.think_off_fallback}
        fallback = ParameterFallback(get_required_parameters(request), self.nonstandard_parameters, value_fallbacks)
        return self._fallbacks.setdefault(key, fallback)  # atomic, so concurrent requests get the same object

    def _require_requested_model(self) -> None:
        """Raise RunError if another model replied: llama-server and LM Studio accept any name for the loaded model."""
        # Azure, under /openai, takes a deployment's name as the tag, and lists and reports base model names.
        is_deployment = re.search(r"/openai(/deployments/[^/]+)?$", self._http.url)
        may_be_other_model = self._is_llama_server or not (
            is_deployment or _is_same_model(self._served_name, self._tag)
        )
        if self._listed_models and may_be_other_model and self._find_listed_entry() is None:
            listed_names = format_truncated_list(list(self._listed_models))
            raise RunError(f"{self._http.url} serves {listed_names}, not {self._tag}; use that name as the tag")

    def _get_optional_json(self, path: str) -> dict[str, Any]:
        """GET `path`, which only local servers need to provide. Send nothing to a vendor's service."""
        return {} if self._is_vendor else self._http.get_optional_json(path)

    def _get_llama_properties(self) -> dict[str, Any]:
        return self._get_optional_json(get_props_path(self._tag))

    def _find_listed_entry(self) -> dict[str, Any] | None:
        return next((entry for name, entry in self._listed_models.items() if _is_same_model(name, self._tag)), None)

    def _find_ollama_entry(self, path: str) -> dict[str, Any]:
        entries = _index_entries(self._get_optional_json(path).get("models"), "name")
        return next((entry for name, entry in entries.items() if normalize_tag(name) == normalize_tag(self._tag)), {})


class HostedBackend(Backend):
    """A backend whose models are instances of `model_class`."""

    model_class: ClassVar[type[HostedModel]]

    @classmethod
    @override
    def is_cloud(cls, endpoint: str, declared_cloud: bool | None) -> bool:
        if get_url_origin(endpoint) == cls.model_class.vendor_origin:
            return True
        return not is_loopback(endpoint) if declared_cloud is None else declared_cloud

    @override
    def open_model(self, candidate: Candidate, permission: Permission) -> Model:
        model = self._create_model(candidate)
        model.require_forwarding_permission(candidate, permission)
        return model

    @override
    def list_downloads(self, candidate: Candidate, permission: Permission) -> Iterator[str]:
        self._create_model(candidate).unload()  # validates the endpoint and the API key, and sends nothing
        yield from ()

    def _create_model(self, candidate: Candidate) -> HostedModel:
        return self.model_class(candidate, self._settings.timeout)


def _split_version(endpoint: str, chat_path: str) -> tuple[str, str]:
    """Return the root and its /v1, which is added unless `endpoint` has a version, a deployment or `chat_path`."""
    root = endpoint.removesuffix(chat_path)
    if root.endswith("/v1"):
        return root.removesuffix("/v1"), "/v1"
    if root != endpoint or re.search(r"/v\d|/openai/deployments/", urlsplit(root).path):
        return root, ""
    return root, "/v1"


def _index_entries(entries: object, key: str) -> dict[str, dict[str, Any]]:
    """Return the objects in the JSON list `entries` by their value of `key`. Ignore anything of another type."""
    if not isinstance(entries, list):
        return {}
    return {str(entry[key]): entry for entry in entries if isinstance(entry, dict) and key in entry}


def _is_same_model(first_name: str, second_name: str) -> bool:
    return normalize_tag(normalize_served_name(first_name)) == normalize_tag(normalize_served_name(second_name))
