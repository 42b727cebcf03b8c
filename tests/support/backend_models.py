"""Opens a backend's model and builds its requests without the engine, for unit tests."""

import contextlib
from pathlib import Path

from pytest_modeleval.config.candidates import Candidate, Sampling
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Request

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
CLOSED_SCHEMA = SCHEMA | {"additionalProperties": False}


def make_request(messages="Hello", *, max_tokens=64, schema=None, options=frozendict(), **fields):
    """Return a request with `fields`. `messages` may be one user text, and `options` are explicit sampling values."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    sampling = frozendict(Sampling(**options).model_dump(exclude={"max_tokens"}))
    return Request(
        messages, sampling, max_tokens, bool(schema), schema, explicit_parameters=frozenset(options), **fields
    )


@contextlib.contextmanager
def open_backend_model(backend_class, endpoint=None, **candidate_keys):
    """Yield the model tiny:1b of `backend_class` at `endpoint`. It is not loaded."""
    candidate = Candidate(tag="tiny:1b", name="tiny", backend="under-test", endpoint=endpoint, **candidate_keys)
    with contextlib.closing(backend_class(Settings(candidates=Path(), datasets=Path()), None)) as backend:
        model = backend.open_model(candidate, Permission())
        try:
            yield model
        finally:
            model.unload()
