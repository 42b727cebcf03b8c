"""The llama.cpp backend on an external server."""

import io

import pytest

from pytest_modeleval.backends.llama_cpp.backend import LlamaCpp
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Request
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.system.progress import Progress


def open_model(server, **fields):
    backend = LlamaCpp(Settings(candidates="unused", datasets="unused"), Progress(io.StringIO()))
    return backend.open_model(Candidate(backend="llama.cpp", endpoint=server.url, **fields), Permission())


def test_think_and_sampling_come_from_each_request(server):
    model = open_model(server, tag="tiny:1b", name="tiny", think="high", options={"temperature": 2})
    for think, temperature in ((False, 0), ("low", 1)):
        model.generate_reply(Request([{"role": "user", "content": "a"}], {"temperature": temperature}, 9, think=think))
    model.unload()
    assert [(body["chat_template_kwargs"], body["temperature"]) for body in server.chats] == [
        ({"enable_thinking": False}, 0),
        ({"enable_thinking": True, "reasoning_effort": "low"}, 1),
    ]


def test_the_candidates_name_does_not_select_the_model_because_other_candidates_share_it(server):
    with pytest.raises(RunError, match="serves tiny:1b, not other"):
        open_model(server, tag="other", name="tiny:1b")
