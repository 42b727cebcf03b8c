"""Wraps a user's client function as a backend, so that a run measures the user's production code."""

import copy
import inspect
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, override
lazy import asyncio

from pytest_modeleval.backends.base import Backend, Model
from pytest_modeleval.backends.stream import StreamAccumulator
from pytest_modeleval.config.candidates import Candidate, Sampling
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import RunError, format_unknown_name
from pytest_modeleval.core.model_info import ModelIdentity, RequestDeviations, RuntimeState
from pytest_modeleval.core.user_functions import UserFunction
from pytest_modeleval.system.progress import Progress

_REQUEST_PARAMETERS = ("system", "max_tokens", "json_mode", "schema", "think")
_MODEL_PARAMETERS = ("tag", "endpoint", "num_ctx")
_PARAMETERS = ("prompt", "messages", "tools", *_REQUEST_PARAMETERS, *_MODEL_PARAMETERS, *Sampling.model_fields)
_STREAMED = sentinel("_STREAMED")


def create_function_backend(name: str, function: Callable[..., Any]) -> type[Backend]:
    """Return a backend class that calls `function` for each request. `name` identifies it in error messages."""
    client = UserFunction("backend", name, function)
    for parameter in client.required_parameters:
        if parameter not in _PARAMETERS:
            raise client.make_error(f"has an {format_unknown_name('parameter', parameter, dict.fromkeys(_PARAMETERS))}")
    if not (client.accepts_parameter("prompt") or client.accepts_parameter("messages")):
        raise client.make_error("must have a parameter named `prompt` or `messages`")

    class FunctionBackend(Backend):
        def __init__(self, settings: Settings, progress: Progress) -> None:
            super().__init__(settings, progress)
            self._runner = asyncio.Runner()  # one event loop for the whole run, because an async client is bound to it

        @override
        def open_model(self, candidate: Candidate, permission: Permission) -> Model:
            return _FunctionModel(candidate, client, self._runner)

        @override
        def close(self) -> None:
            self._runner.close()

    return FunctionBackend


class _FunctionModel(Model):
    def __init__(self, candidate: Candidate, client: UserFunction, runner: asyncio.Runner) -> None:
        self._model_key = candidate.model_key
        self._client = client
        self._runner = runner

    @override
    def load(self) -> bool:
        return False

    @override
    def get_identity(self) -> ModelIdentity:
        model_key = self._model_key
        return ModelIdentity(tag=model_key.tag, url=model_key.endpoint or "", cloud=model_key.is_cloud)

    @override
    def get_runtime_state(self) -> RuntimeState:
        return RuntimeState(is_hardware_unknown=True)

    @override
    def generate_reply(self, request: Request) -> Reply:
        client = self._client
        if request.tools and not (client.accepts_parameter("tools") and client.accepts_parameter("messages")):
            raise RunError(f"{client} needs the parameters `messages` and `tools` to receive tools")
        arguments = self._build_arguments(request)
        accumulator = StreamAccumulator()
        output = client(arguments)
        with client.translate_errors():
            if inspect.isawaitable(output) or isinstance(output, AsyncIterator):
                output = self._runner.run(_resolve_async_output(accumulator, output))
            if output is not _STREAMED:
                _add_output(accumulator, output, request)
        accumulator.mark_end()
        return accumulator.build_reply(is_truncated=False, prompt_tokens=None, output_tokens=None, decode_seconds=0)

    @override
    def get_deviations(self, request: Request) -> RequestDeviations:
        unsent_parameters = {name for name in _PARAMETERS if not self._client.accepts_parameter(name)}
        omitted_roles = [message["role"] for message in request.messages[:-1]]
        if "system" not in unsent_parameters:
            omitted_roles = [role for role in omitted_roles if role != "system"]
        notes = []
        if omitted_roles and "messages" in unsent_parameters:
            omitted = "the system prompt" if omitted_roles == ["system"] else "the earlier messages"
            notes.append(f"{self._client} has no parameter `messages`, so it did not receive {omitted}")
        return RequestDeviations(unsent_parameters, notes=notes, is_user_function=True)

    @override
    def unload(self) -> None:
        pass

    def _build_arguments(self, request: Request) -> dict[str, Any]:
        messages = [dict(message) for message in request.messages]  # a copy, because the function may mutate it
        arguments = {
            **request.sampling,
            **{name: getattr(self._model_key, name) for name in _MODEL_PARAMETERS},
            **{name: getattr(request, name) for name in _REQUEST_PARAMETERS},
            "messages": messages,
            "prompt": messages[-1]["content"],
        }
        if request.tools or "tools" in self._client.required_parameters:
            arguments["tools"] = copy.deepcopy(list(request.tools)) or None
        return arguments


async def _resolve_async_output(accumulator: StreamAccumulator, output: Any) -> Any:
    """Return the awaited `output`. If that is an async iterator, add it to `accumulator` and return _STREAMED."""
    if inspect.isawaitable(output):
        output = await output
    if not isinstance(output, AsyncIterator):
        return output
    async for chunk in output:
        accumulator.add_chunk(chunk, None)
    return _STREAMED


def _add_output(accumulator: StreamAccumulator, output: object, request: Request) -> None:
    """Add the function's `output` for `request` to `accumulator`: an iterator of text, a message or a JSON value."""
    if isinstance(output, Iterator):
        for chunk in output:
            accumulator.add_chunk(chunk, None)
        return
    accumulator.is_streamed = False
    if request.tools and isinstance(output, dict):  # an assistant message
        accumulator.add_tool_calls(output)
        output = output.get("content") or ""
    if not isinstance(output, str | int | float | dict | list):
        raise TypeError(f"it returned {type(output).__name__}; return the reply's text, or yield it in chunks")
    accumulator.add_chunk(output if isinstance(output, str) else json.dumps(output, ensure_ascii=False), None)
