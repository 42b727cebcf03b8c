"""Saving and comparing the measured latencies with pytest-benchmark."""

import json

import pytest

COMPARE_ARGUMENTS = "--benchmark-compare", "--benchmark-compare-fail=median:50%"


@pytest.fixture(autouse=True)
def _write_dataset(project):
    project.write_calibration("s1", "s2", "s3")


def set_saved_median(project, seconds):
    (path,) = project.path.glob(".benchmarks/*/*.json")
    saved = json.loads(path.read_text())
    saved["benchmarks"][0]["stats"]["median"] = seconds
    path.write_text(json.dumps(saved))


@pytest.mark.parametrize("arguments", [(), ("--benchmark-only",), ("--benchmark-cprofile=tottime",), ("-W", "error")])
def test_saved_times_are_the_measured_latencies_and_no_request_is_repeated(project, server, arguments):
    run = project.run("--benchmark-json=times.json", *arguments)
    (saved,) = json.loads((project.path / "times.json").read_text())["benchmarks"]
    assert saved["stats"]["data"] == pytest.approx([e2e_ms / 1000 for e2e_ms in run.get_sample_values("e2e_ms")])
    assert (run.status, len(server.chats)) == (0, 1 + 3)


def test_latency_regression_fails_the_run_and_appears_in_the_summary(project):
    project.run("--benchmark-save=before")
    set_saved_median(project, 1e6)
    assert project.run(*COMPARE_ARGUMENTS).status == 0
    set_saved_median(project, 1e-9)
    run = project.run(*COMPARE_ARGUMENTS)
    assert run.status != 0
    assert "Latency regressed in" in run.summary


@pytest.mark.parametrize("arguments", [("-n", "1"), ("--modeleval-latency-samples=0",), ("--benchmark-disable",)])
def test_comparison_that_could_not_fail_is_rejected(project, arguments):
    project.run("--benchmark-save=before")
    assert project.run(*COMPARE_ARGUMENTS, *arguments).status == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("arguments", [(), ("--benchmark-skip",)])
def test_other_runs_have_no_benchmark(project, arguments):
    run = project.run(*arguments)
    run.outcome.assert_outcomes(passed=1)
    assert "benchmark: 1 tests" not in run.output
