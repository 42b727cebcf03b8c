"""An API key is sent only to its own endpoint, and appears in no output."""

import pytest
from backend_candidates import HOSTED_BACKENDS, write_backend_candidates
from fake_server import ScriptedResponse

KEY = "sk-hunter2/hunter2-hunter2"


@pytest.fixture(autouse=True)
def _set_key(project, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    project.write_calibration("s1", "s2")
    server.installed, server.script = {}, {"": "yes"}


def test_a_key_is_sent_in_its_header_and_masked_in_all_output(project, server):
    write_backend_candidates(project, server, HOSTED_BACKENDS, api_key_env="MY_KEY")
    project.write("bench/test_own.py", "def test_own(model):\n    model.chat('s2')")
    server.script = {"s1": [KEY[:9], KEY[9:]], "s2": ScriptedResponse(status=401, error={"message": f"bad key {KEY}"})}
    run = project.run("--showlocals", "--tb=long", "--junitxml=junit.xml")
    run.outcome.assert_outcomes(errors=2, failed=2)
    sent_keys = {
        ("anthropic-version" in headers, headers.get("x-api-key"), headers.get("Authorization"))
        for headers in server.headers
    }
    assert sent_keys == {(True, KEY, None), (False, None, f"Bearer {KEY}")}
    assert "hunter2" not in run.all_output + (project.path / "junit.xml").read_text()


def test_a_vendor_key_is_not_sent_to_another_endpoint(project, server, monkeypatch, closed_port):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{closed_port}")  # so that no request can reach a vendor
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, KEY)
    write_backend_candidates(project, server, HOSTED_BACKENDS)
    assert project.run("--modeleval-managed").status == 0
    project.write_candidates("- {tag: 'tiny:1b', backend: anthropic, api_key_env: MY_KEY}")
    assert project.run("--modeleval-model=tiny:1b", f"--modeleval-endpoint={server.url}").status == 0
    assert "hunter2" not in str(server.headers)
