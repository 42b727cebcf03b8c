"""The object that the `model` fixture returns."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.chat import Message, Reply
from pytest_modeleval.engine.loaded_model import LoadedModel
from pytest_modeleval.engine.requests import make_request, resolve_max_tokens

_DEFAULT_MAX_TOKENS = 1024


class ModelHandle:
    """Sends a test's own requests to `model` with the settings of `candidate`."""

    def __init__(self, candidate: Candidate, model: LoadedModel) -> None:
        self.candidate = candidate
        self._model = model

    @property
    def url(self) -> str:
        """The server's URL."""
        return self._model.identity.url

    @property
    def tag(self) -> str:
        """The model's name on the server."""
        return self._model.identity.tag

    def __repr__(self) -> str:
        return f"<model {self.tag} at {self.url}>"

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        json_mode: bool = False,
        max_tokens: int | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: Literal["auto", "required"] = "auto",
    ) -> Reply:
        """Send `messages` and return the reply. A string is one user message.

        `messages`, `tools` and `tool_choice` have OpenAI's format. `json_mode` constrains the reply to JSON, and
        `schema` to a JSON Schema. `max_tokens` replaces the candidate's limit.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        max_tokens = max_tokens or resolve_max_tokens(self.candidate, None, _DEFAULT_MAX_TOKENS)
        request = make_request(self.candidate, messages, max_tokens, json_mode, schema)
        return self._model.generate_reply(copy.replace(request, tools=tools, tool_choice=tool_choice))
