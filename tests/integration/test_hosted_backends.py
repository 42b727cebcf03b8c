"""The `openai-compat` and `anthropic` backends: recorded settings, rejected parameters and cloud opt-in."""

import pytest
from backend_candidates import HOSTED_BACKENDS, get_extras, get_row, get_sample_values, write_backend_candidates
from fake_server import ScriptedResponse


@pytest.fixture(autouse=True)
def _emulate_hosted_server(project, server):
    server.installed, server.timings, server.script = {}, False, {"": "yes"}
    project.write_calibration("s1", "s2")


def test_only_measured_metrics_and_sent_settings_are_recorded(project, server):
    write_backend_candidates(project, server, HOSTED_BACKENDS)
    response = ScriptedResponse(["y", "es"], first_token_delay_seconds=0.03, piece_delay_seconds=0.01, tokens=61)
    server.script = {"s1": response, "": "yes"}
    run = project.run()
    for name, path in zip(HOSTED_BACKENDS, ("/v1/chat/completions", "/v1/messages"), strict=True):
        sample = next(sample for sample in run.samples if sample["model_tag"] == name)
        assert (sample["score"], sample["prompt_tokens"], sample["output_tokens"]) == (1, 30, 61)
        assert sample["ttft_ms"] >= 30
        assert sample["e2e_ms"] >= 50
        extras, body = get_extras(run, name), server.get_request_bodies(path)[1]
        settings = extras["settings"]
        assert (settings["temperature"], body["temperature"], "num_ctx" in settings) == (0, 0, False)
        assert ("seed" in settings) == ("seed" in body) == (name != "anthropic")
        assert [get_row(run, name)[column] for column in ("ram_peak_mb", "vram_peak_mb", "digest", "gpu")] == [""] * 4
        assert extras["accelerator"].startswith("unknown")


def test_a_cloud_endpoint_runs_only_if_selected(project):
    project.write(
        "candidates.yaml",
        """
        defaults: {backend: openai-compat, endpoint: "http://mine.invalid", cloud: false}
        candidates:
          - {tag: own}
          - {tag: gateway, endpoint: "https://gateway.invalid/v1"}
          - {tag: claude, backend: anthropic, cloud: false}
        """,
    )

    def collect_models(*args):
        return [node_id.split("[")[1].rstrip("]") for node_id in project.collect_ids(*args)]

    assert (collect_models(), collect_models("-m", "cloud")) == (["own"], ["gateway", "claude"])
    assert collect_models("--modeleval-endpoint=https://gateway.invalid/v1", "-m", "not local") == ["own", "gateway"]
    project.write("pytest.ini", "[pytest]\nmodeleval_endpoint = https://gateway.invalid/v1")
    assert collect_models() == []


def test_a_remote_model_behind_a_local_ollama_needs_an_opt_in_on_any_protocol(project, server):
    write_backend_candidates(project, server, ["openai-compat"])
    server.installed["tiny:1b"] = {"remote_host": "https://elsewhere.invalid"}
    assert (project.run().row["status"], server.chats) == ("skipped", [])


def test_rejected_parameters_are_omitted_and_not_recorded_unless_explicit(project, server):
    accepted_keys = {"model", "messages", "stream", "stream_options", "max_completion_tokens", "seed", "top_p"}
    server.get_rejection_message = lambda body: next(
        (f"Unknown parameter: '{key}'" for key in body if key not in accepted_keys), None
    )
    common_keys = f"tag: 'tiny:1b', backend: openai-compat, endpoint: '{server.url}'"
    project.write_candidates(f"""
        - {{name: default, {common_keys}}}
        - {{name: explicit, options: {{top_k: 5}}, {common_keys}}}
    """)
    run = project.run()
    extras = get_extras(run, "default")
    assert (get_row(run, "default")["accuracy"], extras["n_timed"]) == ("1.0", 2)
    assert accepted_keys in map(set, server.chats)
    expected = {"temperature": None, "seed": 42, "top_p": 1, "max_tokens": 64, "json_mode": False, "repeats": 1}
    assert extras["settings"] == expected
    assert "rejected the temperature" in run.output
    assert "Unknown parameter: 'top_k'" in get_row(run, "explicit")["error"]


def test_json_mode_falls_back_and_is_validated_locally(project, server):
    rows = [{"q": question, "label": "yes"} for question in ("s1", "s2")]
    project.write_task("prompt: '{q}'\nscorer: contains\njson_mode: true", rows)
    server.script = {"s1": '{"a": "yes"}', "s2": "yes"}
    server.get_rejection_message = lambda body: (
        "json_schema" in body.get("response_format", ()) and "This response_format is off"
    )
    write_backend_candidates(project, server, HOSTED_BACKENDS, tasks="own")
    run = project.run()
    assert [get_sample_values(run, name, "score") for name in HOSTED_BACKENDS] == [[1, 0], [1, 0]]
    assert server.get_request_bodies("/v1/chat/completions")[-1]["response_format"] == {"type": "json_object"}
    assert "did not enforce JSON mode" in get_row(run, "anthropic")["extras_json"]
    assert "did not enforce JSON mode" in run.output


def test_a_rejected_schema_affects_no_other_task(project, server):
    for name, schema in (("a", "{type: object, minProperties: 1}"), ("b", "{type: object}")):
        project.write_task(f"prompt: '{{q}}'\nscorer: contains\nschema: {schema}", [{"q": "s", "label": 1}], name)
    server.get_rejection_message = lambda body: "minProperties" in str(body) and "Invalid schema for response_format"
    write_backend_candidates(project, server, ["openai-compat"], tasks=["a", "b"])
    run = project.run()
    assert [body["response_format"]["type"] for body in server.chats[-3:]] == ["json_object", *["json_schema"] * 2]
    assert ["rejected the schema" in row["extras_json"] for row in run.rows] == [True, False]


def test_a_reply_from_another_model_is_an_error_unless_the_tag_is_listed(project, server):
    server.listed = [{"id": "other"}, {"id": "listed"}]
    common_keys = f"backend: openai-compat, endpoint: '{server.url}', cloud: true"
    project.write_candidates(f"- {{tag: unlisted, {common_keys}}}\n- {{tag: listed, {common_keys}}}")
    run = project.run("-m", "cloud")
    assert "serves other, listed, not unlisted" in get_row(run, "unlisted")["error"]
    assert "the server reported the model name other" in run.output


def test_anthropic_gets_its_own_request_format(project, server):
    server.get_rejection_message = lambda body: (
        {"temperature", "thinking"} <= body.keys() and "`temperature` must be 1 when thinking is enabled"
    )
    server.script = {"": ScriptedResponse("yes", thinking="hm")}
    write_backend_candidates(project, server, ["anthropic"], think=True)
    run = project.run()
    body = server.chats[-1]
    assert (body["system"][:12], [message["role"] for message in body["messages"]]) == ("Put the text", ["user"])
    assert (body["thinking"]["budget_tokens"], body["max_tokens"]) == (2048, 2112)
    assert run.get_sample_values("thinking") == ["hm"] * 2
    assert server.headers[-1]["anthropic-version"] == "2023-06-01"
    assert run.extras["settings"]["temperature"] is None
