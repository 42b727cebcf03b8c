"""Downloading the mobile set's published files, from a server on loopback."""

import pytest
from fake_files import redirect_hub
from mobile_set import GPQA, MATH_TASK, ONCE, create_stub_datasets, pin_stub_gpqa, serve_asset, share_math_worker


@pytest.fixture
def file_server(monkeypatch):
    with serve_asset(monkeypatch) as server:
        yield server


def test_a_plan_lists_a_download_that_a_run_makes_once(project, file_server, monkeypatch):
    share_math_worker(monkeypatch)
    plan = project.run(MATH_TASK, "--modeleval-plan")
    assert plan.status == 0
    assert "500 samples, 2501 requests" in plan.output
    assert "test.jsonl, from 127" in plan.output
    assert "offline prevents" in project.run(MATH_TASK, "--modeleval-offline").output
    assert "needs a judge" in project.run(f"{MATH_TASK},omniscience").output
    assert file_server.requests == []
    run = project.run(MATH_TASK, ONCE)
    assert (run.row["n_samples"], "downloading test.jsonl" in run.output) == ("1", True)
    assert project.run(MATH_TASK, ONCE, "--modeleval-offline").row["n_samples"] == "1"
    assert len(file_server.requests) == 1


def test_gpqa_is_fetched_with_the_users_token(project, server, file_server, monkeypatch, tmp_path):
    create_stub_datasets(project, server)
    (project.path / "datasets/gpqa_diamond/gpqa_diamond.csv").unlink()
    file_server.responses, file_server.token = [(200, GPQA.encode(), len(GPQA))], "hf_stub"
    pin_stub_gpqa(monkeypatch)
    redirect_hub(monkeypatch, file_server.url, tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "absent_token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    project.write("pytest.ini", "[pytest]\nmodeleval_tasks = gpqa_diamond")
    assert "accept the dataset's terms" in project.run().output
    monkeypatch.setenv("HF_TOKEN", file_server.token)
    run = project.run()
    assert (run.row["n_samples"], file_server.token in run.all_output) == ("2", False)
    assert file_server.requests[-1].startswith("/datasets/Idavidrein/gpqa/resolve/633f5ee8")
    file_server.requests.clear()
    assert (project.run("--modeleval-offline").row["n_samples"], file_server.requests) == ("2", [])
