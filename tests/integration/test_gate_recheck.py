"""The recheck: before the gate fails, it requests changed replies again with an empty prompt cache."""

from fake_server import ScriptedResponse
from gate_project import SAMPLE_IDS, record_calibration


def test_reply_changed_by_the_prompt_cache_does_not_fail_the_gate(project, server, backend):
    record_calibration(project, server)
    faster_response = ScriptedResponse("yes", tokens=101)
    server.script = {"Text: s3": lambda _: "no" if server.cached else faster_response, "": "yes"}
    project.write("bench/test_own.py", "def test_own(result): assert result.accuracy == 1")
    run = project.run_gate()
    run.outcome.assert_outcomes(passed=2)
    assert (run.row["accuracy"], set(run.get_sample_values("reply"))) == ("1.0", {"yes"})
    assert run.get_sample_values("isolated") == [index == 3 for index in range(10)]
    # The rechecked attempt keeps the timings of its first request.
    assert len(set(run.get_sample_values("tps"))) == 1
    assert float(run.row["tps_p95"]) == run.get_sample_values("tps")[0]
    assert len(server.chats) == 1 + 10 + 1


def test_improved_samples_are_rechecked_too(project, server):
    record_calibration(project, server, SAMPLE_IDS[1:])
    server.script = {"Text: s0": lambda _: "yes" if server.cached else "no"}
    server.script |= {"Text: s1": lambda _: "no" if server.cached else "yes", "Text: s2": "no", "": "yes"}
    run = project.run_gate()
    assert (run.status, run.row["accuracy"], run.extras["gate"]["asked_again"]) == (1, "0.8", 3)


def test_cell_without_a_drift_is_not_rechecked(project, server):
    record_calibration(project, server, SAMPLE_IDS[1:])
    server.set_correct_samples(*SAMPLE_IDS)
    assert (project.run_gate().status, len(server.chats)) == (0, 1 + 10)


def test_server_error_in_the_recheck_is_a_cell_error(project, server):
    record_calibration(project, server)
    server.script = {
        "Text: s3": lambda _: "no" if server.cached else ScriptedResponse(status=400, error="bad"),
        "": "yes",
    }
    run = project.run_gate()
    run.outcome.assert_outcomes(errors=1)
    assert (run.row["status"], run.row["accuracy"]) == ("error", "")


def test_prompt_cache_does_not_fail_a_pooled_verdict(project, server):
    project.write_calibration(*(f"d{index}" for index in range(4)), language="de")
    project.write_calibration(*SAMPLE_IDS[:4])
    server.script = {"": "yes"}
    project.record_baseline()
    server.script = {"": lambda _: "no" if server.cached else "yes"}
    assert project.run_gate("--modeleval-gate=significant").status == 0
