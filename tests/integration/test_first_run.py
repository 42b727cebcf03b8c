"""The output of a run of the smoke tier."""

import pytest
from command_line import run_cli
from fake_server import ScriptedResponse
from project import DISABLED_PLUGIN_ARGUMENTS, Run

SMOKE_CANDIDATE = "- {tag: 'tiny:1b', tier: smoke}\n"
RANKING_PHRASES = ("too few samples", "suspect", "Recommendations", "Ranking", "Production-ready")


def get_next_arguments(run):
    arguments = run.outcome.outlines[-2].split()
    assert arguments[-1] == "--modeleval-plan"
    return arguments[arguments.index("bench") :]


def test_smoke_run_prints_timings_report_path_and_next_command(project, server, capsys):
    project.write_calibration(*"abcdef")
    project.write_task("prompt: '{q}'\nscorer: exact", [{"q": "a", "label": "b"}])
    project.write_candidates(
        SMOKE_CANDIDATE
        + "- {tag: 'big:cloud', tier: 1}\n- {tag: 'a:1b', tier: local}\n- {tag: 'small:3b', tier: modern}"
    )
    server.script = {"": "no"}
    run = project.run("-m", "smoke", "--no-header")
    assert run.status == 0
    assert len(run.output.splitlines()) <= 20
    run.outcome.stdout.fnmatch_lines(
        [
            "  model * server * cells  usable  TTFT ms  tokens/s  e2e ms*",
            "  tiny:1b  ollama 0.99.0      2     7/7 *",
            f"Report: {run.directory / 'report.html'}",
        ]
    )
    assert run.output.count("report.html") == 1
    capsys.readouterr()
    run_cli(["report", str(run.directory), "--output=merged"])
    for text in (run.output, run.summary, run.page, capsys.readouterr().out):
        assert "Smoke test passed: 2 cells measured." in text
        assert [phrase for phrase in RANKING_PHRASES if phrase in text] == []

    arguments = get_next_arguments(run)
    assert arguments == ["bench", "-m", "modern", "--modeleval-plan"]
    plan = Run(project, project.pytester.runpytest_inprocess(*arguments, *DISABLED_PLUGIN_ARGUMENTS))
    assert (plan.status, "small:3b" in plan.output) == (0, True)


@pytest.mark.parametrize(
    ("other_candidates", "expected"),
    [
        ("- {tag: 'big:cloud'}\n- {tag: 'small:3b'}", ["--modeleval-model=small:3b"]),
        ("", ["--modeleval-model=gemma3:1b-it-q4_K_M", "--modeleval-backend=ollama"]),
    ],
)
def test_next_command_names_a_model_if_there_is_no_other_tier(project, other_candidates, expected):
    project.write_calibration("s1")
    project.write_candidates(SMOKE_CANDIDATE + other_candidates)
    assert get_next_arguments(project.run("-m", "smoke", "--modeleval-samples=1"))[1:-1] == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("", "small:3b gave no usable reply (2 empty)"),
        (ScriptedResponse(error="no such layer", status=400), "no such layer"),
    ],
)
def test_smoke_run_fails_if_one_model_does_not_work(project, server, capsys, reply, expected):
    project.write_calibration("s1", "s2")
    project.write_candidates(SMOKE_CANDIDATE + "- {tag: 'small:3b', tier: smoke}")
    server.script = {"s": lambda body: reply if body["model"] == "small:3b" else "yes"}
    run = project.run("-m", "smoke")
    assert (run.status, "--modeleval-plan" in run.output) == (1, False)
    capsys.readouterr()
    run_cli(["report", str(run.directory), "--output=merged"])
    for text in (run.output, run.page, capsys.readouterr().out):
        assert ("Smoke test failed" in text, expected in text, "Other tests" in text) == (True, True, False)


def test_gate_decides_the_result_of_a_smoke_run_with_a_baseline(project, server):
    project.write_calibration("s1", "s2")
    project.write_candidates(SMOKE_CANDIDATE)
    server.script = {"s": "yes"}
    project.record_baseline()
    server.script = {"s": ""}
    run = project.run_gate()
    assert run.status == 1
    for expected in ("Gate failed: 1 drifted.", "To rerun [tiny:1b]", "tiny:1b gave no usable reply"):
        assert expected in run.output
