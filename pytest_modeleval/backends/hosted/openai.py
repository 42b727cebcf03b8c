"""The `openai-compat` backend: LM Studio, vLLM, TGI, gateways and OpenAI itself."""

from dataclasses import replace
from typing import Any, override
from urllib.parse import urlsplit

from pytest_modeleval.backends.chat_completions import (
    build_chat_body,
    build_response_format,
    build_template_kwargs,
    stream_chat,
)
from pytest_modeleval.backends.hosted.base import (
    HostedBackend,
    HostedModel,
    get_fallback_key,
    get_json_parameter_name,
    get_required_parameters,
)
from pytest_modeleval.backends.hosted.parameter_fallback import Encoding, ParameterEncodings, ValueFallback
from pytest_modeleval.backends.hosted.structured_outputs import qualifies_for_strict_mode
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.model_info import RequestDeviations

# Not in OpenAI's protocol. Local servers accept them, and apply their own defaults to those that are not sent.
_EXTENSION_PARAMETERS = ("typical_p", "repeat_last_n", "min_p", "top_k")
_STANDARD_PARAMETERS = ("presence_penalty", "frequency_penalty", "top_p", "seed")
_LOWEST_EFFORTS = ("minimal", "low")
_REASONING_REQUIRED_PATTERN = r"(?is)reasoning is mandatory|^(?=.*reasoning.effort).*(?:\bnone\b|\blow\b)"
_OPENROUTER_HOSTS = ("openrouter.ai", "eu.openrouter.ai", "us.openrouter.ai")
_UNDEFINED_ON_OPENROUTER = ("isolated", "usage", "typical_p", "repeat_last_n")


def _get_effort(think: bool | str) -> str:
    return "medium" if think is True else think or "none"


def _build_think_encodings(think: bool | str) -> list[Encoding]:
    template_kwargs = build_template_kwargs(think)
    effort = {"reasoning_effort": _get_effort(think)}
    return [template_kwargs, effort] if think is True else [template_kwargs | effort, effort, template_kwargs]


def _build_json_encodings(request: Request) -> list[Encoding]:
    if not request.json_mode:
        return []
    encodings: list[Encoding] = [build_response_format(request), {"response_format": {"type": "json_object"}}]
    if request.schema and qualifies_for_strict_mode(request.schema):
        encodings.insert(0, build_response_format(request, strict=True))
    return encodings


class _OpenAiModel(HostedModel):
    chat_path = "/chat/completions"
    vendor_origin = "https://api.openai.com"
    vendor_key_env = "OPENAI_API_KEY"
    azure_key_header = "api-key"
    parameters_ignored_by_ollama = (*_EXTENSION_PARAMETERS, "repeat_penalty")
    nonstandard_parameters = (*parameters_ignored_by_ollama, "isolated", "think")
    think_off_fallback = ValueFallback(
        _REASONING_REQUIRED_PATTERN, [{"reasoning_effort": effort} for effort in _LOWEST_EFFORTS]
    )

    @property
    @override
    def allows_retiming(self) -> bool:
        """Of the servers of this protocol, only llama-server applies `cache_prompt` and always reports a cache hit."""
        return self._is_llama_server

    @override
    def build_encodings(self, request: Request) -> ParameterEncodings:
        sampling = request.sampling
        penalties = [{name: sampling["repeat_penalty"]} for name in ("repeat_penalty", "repetition_penalty")]
        return {
            "isolated": [{"cache_prompt": False}] if request.isolated else [],
            **{name: [{name: sampling[name]}] for name in _EXTENSION_PARAMETERS},
            "repeat_penalty": [penalties[0] | penalties[1], *penalties],
            "think": _build_think_encodings(request.think),
            "usage": [{"stream_options": {"include_usage": True}}],
            **{name: [{name: sampling[name]}] for name in _STANDARD_PARAMETERS},
            get_json_parameter_name(request): _build_json_encodings(request),
            "max_tokens": [{name: request.max_tokens} for name in ("max_tokens", "max_completion_tokens")],
            "temperature": [{"temperature": sampling["temperature"]}],
        }

    @override
    def get_schema(self, json_encoding: Encoding) -> object:
        return json_encoding["response_format"].get("json_schema", {}).get("schema")

    @override
    def send_request(self, request: Request, parameters: dict[str, Any]) -> Reply:
        body = build_chat_body(self._tag, request) | parameters
        return stream_chat(self._http, self._request_path, body, request, keep_alive=self._uses_keep_alive)


class _OpenRouterModel(_OpenAiModel):
    """By default OpenRouter ignores unsupported parameters, and balances requests over providers and quantizations."""

    think_off_fallback = ValueFallback(
        _REASONING_REQUIRED_PATTERN, [{"reasoning.effort": effort} for effort in _LOWEST_EFFORTS]
    )

    def __init__(self, candidate: Candidate, timeout_seconds: float) -> None:
        super().__init__(candidate, timeout_seconds)
        self._pinned_providers: dict[object, str] = {}

    @override
    def build_encodings(self, request: Request) -> ParameterEncodings:
        """Return only parameters that OpenRouter defines and, if it lists the model, that a provider supports."""
        encodings = {
            **super().build_encodings(request),
            "think": [{"reasoning.effort": _get_effort(request.think)}],
            "repeat_penalty": [{"repetition_penalty": request.sampling["repeat_penalty"]}],
        }
        required_parameters = get_required_parameters(request)
        return {
            name: alternatives if name in required_parameters else list(filter(self._is_supported, alternatives))
            for name, alternatives in encodings.items()
            if name not in _UNDEFINED_ON_OPENROUTER
        }

    @override
    def send_request(self, request: Request, parameters: dict[str, Any]) -> Reply:
        routing_key = _get_routing_key(request)
        routing: dict[str, Any] = {"require_parameters": True}
        if pinned_provider := self._pinned_providers.get(routing_key):
            routing |= {"order": [pinned_provider], "allow_fallbacks": False}
        reply = super().send_request(request, parameters | {"provider": routing})
        if reply.provider:
            pinned_provider = self._pinned_providers.setdefault(routing_key, reply.provider)
            if reply.provider != pinned_provider:
                raise RunError(
                    f"OpenRouter served {self._tag} from both {pinned_provider} and {reply.provider}; "
                    "allow one provider in the account's settings"
                ).with_redacted_message()
        return reply

    @override
    def get_deviations(self, request: Request) -> RequestDeviations:
        deviations = super().get_deviations(request)
        if provider := self._pinned_providers.get(_get_routing_key(request)):
            return replace(deviations, extra_settings={**deviations.extra_settings, "provider": provider})
        return deviations

    def _is_supported(self, encoding: Encoding) -> bool:
        supported_names = (self._find_listed_entry() or {}).get("supported_parameters")
        names = [key.partition(".")[0] for key in encoding]
        if "response_format" in encoding and self.get_schema(encoding):
            names.append("structured_outputs")
        return not supported_names or all(name in supported_names for name in names)


def _get_routing_key(request: Request) -> object:
    """Return the key under which `request` is pinned. Providers differ in support for parameters, JSON and tools."""
    return get_fallback_key(request), request.json_mode and get_json_parameter_name(request), bool(request.tools)


class OpenAiCompatBackend(HostedBackend):
    """Sends requests to any server that implements OpenAI's chat completions API."""

    model_class = _OpenAiModel

    @override
    def _create_model(self, candidate: Candidate) -> HostedModel:
        if urlsplit(candidate.endpoint or "").hostname in _OPENROUTER_HOSTS:
            return _OpenRouterModel(candidate, self._settings.timeout)
        return super()._create_model(candidate)
