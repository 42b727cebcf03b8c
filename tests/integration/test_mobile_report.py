"""The mobile set's report section: the time limit and eligibility."""

import re

import pytest
from command_line import run_cli
from fake_server import ScriptedResponse
from mobile_set import (
    GPQA_TASK,
    JUDGE,
    MODEL_INFO,
    OMNISCIENCE_TASK,
    ONCE,
    create_stub_datasets,
    get_table_row,
    script_fact_replies,
)


@pytest.fixture(autouse=True)
def _prepare_stubs(project, server):
    create_stub_datasets(project, server)


def test_the_one_minute_view_uses_the_measured_speed_or_a_stated_one(project, server, capsys):
    script_fact_replies(
        server,
        *(ScriptedResponse("right", tokens=n, decode_seconds=(n - 1) / 10) for n in (2, 600, 601)),
        "I don't know.",
    )
    run = project.run(OMNISCIENCE_TASK, JUDGE)
    assert get_table_row(run, "tiny:1b")[4] == "87.5"
    assert get_table_row(run, "tiny:1b", "Within one minute")[4:] == ["50.0", "-", "-", "10.0", "measured"]
    for speed, expected in (
        ("5", r"29\.2 .* 5 stated"),
        ("1, Tiny:1b=11", r"87\.5 .* 11 stated"),
        ("tiny=1", "no model here"),
    ):
        run_cli(["report", str(run.directory), f"--device-tps={speed}"])
        assert re.search(expected, capsys.readouterr().out.partition("Within one minute")[2])
    untimed = project.run(OMNISCIENCE_TASK, JUDGE, "--modeleval-latency-samples=0")
    assert set(get_table_row(untimed, "tiny:1b", "Within one minute")) == {"-"}
    assert "expected one number" in project.run(OMNISCIENCE_TASK, JUDGE, "--modeleval-device-tps=12,5").output


def test_a_reply_that_is_only_too_slow_gets_no_link_to_wrong_samples(project, server):
    script_fact_replies(server, *[ScriptedResponse("right", tokens=601, decode_seconds=60)] * 4)
    run = project.run(OMNISCIENCE_TASK, JUDGE)
    assert (get_table_row(run, "tiny:1b", "Within one minute")[4], 'href="#cell-' in run.page) == ("0.0", False)


def test_the_report_distinguishes_eligible_too_large_and_failed_models(project, server, capsys):
    sizes = {"fits": 2e9, "huge": 7e9, "broken": 1e9, "unseen": 0}
    server.installed = {f"{name}:1": {"size": int(size)} for name, size in sizes.items()}
    server.model_info, server.unloadable = MODEL_INFO, {"broken:1"}
    project.write_candidates("".join(f"- tag: {tag}\n" for tag in server.installed))
    run = project.run_gate(GPQA_TASK, ONCE, "--modeleval-update-baseline")
    assert [" ".join(get_table_row(run, name, "Eligibility")[:-3]) for name in sizes] == [
        *("eligible", "too large", "eligible but failed to run"),
        "unknown: its GGUF file was not available",
    ]
    run_cli(["report", "baseline"])
    assert "huge:1 (too large)" in capsys.readouterr().out


def test_a_model_that_is_too_large_is_never_recommended(project, server):
    create_stub_datasets(project, server, fact_count=30)
    server.installed |= {"tiny:1b": {"size": 10**9}, "huge:1": {"size": 9 * 10**9}}
    project.write_candidates("- tag: tiny:1b\n- tag: huge:1")
    server.script = {"Fact": lambda body: "right" if body["model"] == "huge:1" else "wrong"}
    assert "no other eligible model" in project.run(OMNISCIENCE_TASK, JUDGE).output
