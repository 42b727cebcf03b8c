import contextlib

import pytest
from backend_models import open_backend_model


@pytest.fixture
def load_model(server):
    """A function that loads a backend's model on a fake server that is neither Ollama nor llama-server."""
    server.installed, server.timings, server.script = {}, False, {"": "yes"}
    with contextlib.ExitStack() as stack:

        def load_model(backend_class, path="", **candidate_keys):
            model = stack.enter_context(open_backend_model(backend_class, server.url + path, **candidate_keys))
            model.load()
            return model

        yield load_model
