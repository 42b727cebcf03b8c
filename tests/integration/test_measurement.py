"""Which settings are sent, and which requests are timed."""

import json

import pytest
from fake_server import ScriptedResponse


def test_ttft_tps_and_e2e_match_the_scripted_responses(project, server, backend):
    server.script = {
        "s1": ScriptedResponse(first_token_delay_seconds=0.1, end_delay_seconds=0.05, tokens=11, decode_seconds=0.5),
        "s2": ScriptedResponse(end_delay_seconds=0.05, tokens=31, decode_seconds=0.5),
        "s3": ScriptedResponse(
            ["", "ok"], "hm", first_token_delay_seconds=0.05, piece_delay_seconds=0.025, tokens=41, decode_seconds=1
        ),
    }
    project.write_calibration("s1", "s2", "s3")
    run = project.run()
    assert (run.row["tps_p50"], run.row["tps_p95"]) == ("40.0", "60.0")
    assert all(sample["ttft_ms"] < sample["e2e_ms"] for sample in run.samples)
    for metric, minimums_ms in {"ttft": (100, 0, 50), "e2e": (150, 50, 100)}.items():
        values_ms = run.get_sample_values(f"{metric}_ms")
        assert all(value >= minimum for value, minimum in zip(values_ms, minimums_ms, strict=True))
        # The percentiles are those of the three samples, without the warm-up.
        assert [float(run.row[f"{metric}_p{percent}_ms"]) for percent in (50, 95)] == sorted(values_ms)[1:]


def test_a_metric_that_was_not_measured_is_empty(project, server, backend):
    server.script = {"s1": ScriptedResponse("", tokens=1)}
    project.write_calibration("s1")
    row = project.run().row
    assert float(row["e2e_p50_ms"]) > 0
    assert {row[name] for name in ("ttft_p50_ms", "tps_p50", "vram_resident_mb", "vram_peak_mb", "gpu")} == {""}


@pytest.mark.parametrize(("limit", "expected_timed"), [(0, [False] * 3), (2, [True, True, False])])
def test_only_the_first_requests_are_timed_and_all_are_scored(project, limit, expected_timed):
    project.write_calibration("s1", "s2", "s3", "s4")
    run = project.run(f"--modeleval-latency-samples={limit}", "--modeleval-samples=3")
    assert [e2e_ms is not None for e2e_ms in run.get_sample_values("e2e_ms")] == expected_timed
    assert (run.row["n_samples"], run.extras["n_timed"], run.row["e2e_p50_ms"] != "") == ("3", limit, limit > 0)


def test_a_prompt_that_the_server_may_have_cached_is_never_timed(project, server):
    server.emulate_ollama_0_40("mlx")  # its disk cache survives the warm-up
    project.write_candidates(f"- {{tag: 'tiny:1b', endpoint: '{server.url}'}}")
    project.write_calibration("s1")
    project.write_calibration("s1", "s2", language="de")
    run = project.run("--modeleval-repeats=2")
    timed_attempts = [
        (sample["language"], sample["id"], sample["repeat"]) for sample in run.samples if sample["e2e_ms"]
    ]
    assert timed_attempts == [("en", "s1", 0), ("de", "s2", 0)]


def test_a_cache_hit_on_an_external_llama_server_is_not_timed(project, server):
    server.script = {"s1": ScriptedResponse(cached_tokens=29), "s2": ScriptedResponse(cached_tokens=20)}
    project.write_calibration("s1", "s2")
    run = project.run("--modeleval-backend=llama.cpp", f"--modeleval-endpoint={server.url}")
    assert [ttft_ms is not None for ttft_ms in run.get_sample_values("ttft_ms")] == [False, True]


def test_repeats_change_the_seed_and_do_not_narrow_the_interval(project, server):
    project.write_calibration("s1", "s2")
    server.script = {"s1": "yes"}
    single_row = project.run().row
    repeated_row = project.run("--modeleval-repeats=3").row
    assert sorted(body["options"]["seed"] for body in server.chats[-6:]) == [42, 42, 43, 43, 44, 44]
    for column in ("n_samples", "accuracy", "accuracy_low", "accuracy_high"):
        assert single_row[column] == repeated_row[column]


def test_every_setting_is_sent_and_recorded_and_the_reply_text_is_unchanged(project, server, backend):
    chunks = ["Привет ", "✅\u2028", "\x85 data: x\n"]
    server.script = {"s1": ScriptedResponse(chunks)}
    project.write_calibration("s1")
    run = project.run("--modeleval-num-ctx=4096")
    assert run.samples[0]["reply"] == "".join(chunks)
    warm_up, request = server.chats
    sent = request.get("options", request)
    sampling = {"temperature": 0, "seed": 42, "top_k": 40, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    assert sampling.items() <= sent.items()
    assert (sampling | {"max_tokens": 64, "num_ctx": 4096, "think": False}).items() <= run.extras["settings"].items()
    assert warm_up["messages"][0] == request["messages"][0]
    if backend == "ollama":
        assert [request[name] for name in ("truncate", "shift", "think")] == [False] * 3
        assert sent["num_predict"] == 64
        assert {body["options"]["num_ctx"] for body in server.get_request_bodies("/api/chat")} == {4096}
    else:
        assert (sent["max_tokens"], sent["chat_template_kwargs"]) == (64, {"enable_thinking": False})


def test_thinking_gets_a_budget_when_on_and_a_warning_when_off(project, server):
    project.write_candidates("- {tag: 'tiny:1b', think: [false, true]}")
    project.write_calibration("s1")
    server.script = {"s1": ScriptedResponse("yes", thinking="no")}
    run = project.run()
    sent_limits = [(body["think"], body["options"]["num_predict"]) for body in server.chats[1::2]]
    assert sent_limits == [(False, 64), (True, 2112)]
    assert run.get_sample_values("score") == [1, 1]
    notes = [json.loads(row["extras_json"])["notes"] for row in run.rows]
    assert notes == [["the model reasoned although thinking is off; replies with reasoning had max_tokens=2112"], []]


def test_a_cell_that_fails_on_length_names_the_setting_to_raise(project, server):
    cases_by_language = {
        "de": (ScriptedResponse(reason="length", tokens=64), "max_tokens"),
        "es": (ScriptedResponse("", thinking="hm", reason="length", tokens=2112), "output limit while thinking"),
        "fr": (ScriptedResponse("<think>yes", reason="length", tokens=2112), "output limit while thinking"),
        "it": (ScriptedResponse(reason="length", tokens=9), "--modeleval-num-ctx"),
        "ko": (ScriptedResponse("yes", prompt_tokens=4096), "--modeleval-num-ctx"),  # the server truncated the prompt
    }
    for language, (response, _) in cases_by_language.items():
        project.write_calibration(f"sample-{language}", language=language)
        server.script[f"sample-{language}"] = response
    run = project.run()
    assert len(run.rows) == len(cases_by_language)
    for row in run.rows:
        _, expected_hint = cases_by_language[row["language"]]
        assert row["accuracy"] == "0.0"
        assert expected_hint in json.loads(row["extras_json"])["notes"][-1]
        assert expected_hint in run.output


def test_a_context_length_that_the_server_lowered_is_recorded(project, server, backend):
    server.ps["context_length"] = 2048
    project.write_calibration("s1")
    run = project.run()
    assert run.extras["settings"]["num_ctx"] == 2048
    assert "context is 2048 tokens, not the requested 4096" in run.output
