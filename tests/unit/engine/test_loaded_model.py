"""Which repeated prompts are timed on a server that neither reports cache hits nor clears its cache."""

import pytest
from backend_models import make_request

from pytest_modeleval.backends.base import Model
from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.model_info import ModelIdentity
from pytest_modeleval.engine.loaded_model import LoadedModel


class ScriptedModel(Model):
    """Replies with a time to first token of `ttft_ms`."""

    ttft_ms = 100

    def load(self):
        return False

    def get_identity(self):
        return ModelIdentity(tag="tiny:1b", url="")

    def generate_reply(self, request):
        return Reply("yes", ttft_ms=self.ttft_ms, e2e_ms=self.ttft_ms + 50)


@pytest.mark.parametrize(
    ("first_ttft_ms", "second_ttft_ms", "expected_ttft_ms"),
    [(100, 95, 95), (100, 140, 140), (100, 75, None), (100, 8, None), (6, 3, 3)],
)
def test_a_repeated_prompt_is_timed_unless_its_latency_reveals_a_cache_hit(
    first_ttft_ms, second_ttft_ms, expected_ttft_ms
):
    model = LoadedModel(server := ScriptedModel(), None)
    timings = []
    for candidate_name, ttft_ms in (("greedy", first_ttft_ms), ("sampled", second_ttft_ms)):
        server.ttft_ms = ttft_ms
        model.warm_up(make_request("warm-up"), candidate_name)
        timings += [model.generate_reply(make_request("question")).ttft_ms for _ in range(2)]
    assert timings == [first_ttft_ms, None, expected_ttft_ms, None]
