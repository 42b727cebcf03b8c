"""The arguments that a function backend receives."""

from backend_models import make_request, open_backend_model

from pytest_modeleval.backends.function import create_function_backend


def test_think_and_sampling_come_from_the_request():
    def generate_text(prompt, tag, num_ctx, think, temperature):
        return f"{tag} {num_ctx} {think} {temperature}"

    backend_class = create_function_backend("own", generate_text)
    with open_backend_model(backend_class, think="low", options={"temperature": 2}) as model:
        requests = [make_request(think=True, options={"temperature": 0.5}), make_request()]
        texts = [model.generate_reply(request).text for request in requests]
    assert texts == ["tiny:1b 4096 True 0.5", "tiny:1b 4096 False 0"]
