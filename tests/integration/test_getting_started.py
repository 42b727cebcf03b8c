"""The first steps of a new user: `modeleval init`, --modeleval-plan, and the examples in the manual."""

import re
import shlex
import shutil

import pytest
from command_line import run_cli
from fake_files import MODEL_CONFIG_FILES, build_hub_files, redirect_hub, serve_files
from project import DISABLED_PLUGIN_ARGUMENTS, ROOT, Run

PLAN = "--modeleval-plan"


@pytest.fixture
def initialized_project(project):
    """Return a project that `modeleval init` has written."""
    shutil.rmtree(project.path / "bench")
    for name in ("candidates.yaml", "pytest.ini"):
        (project.path / name).unlink()
    assert run_cli(["init"]) == 0
    return project


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_init_writes_a_project_that_runs(initialized_project, server):
    server.script = {"": "Billing."}
    packaged, example = initialized_project.run("--modeleval-model=tiny:1b", "--modeleval-languages=en").rows
    assert (packaged["task"], packaged["n_samples"]) == ("calibration", "20")
    assert (example["task"], example["n_samples"], example["accuracy"]) == ("tickets", "21", "0.333333")
    assert [node_id.split("][")[1::2] for node_id in initialized_project.collect_ids("-m", "smoke")] == [
        ["calibration", "en]"],
        ["tickets", "en]"],
    ]
    assert (initialized_project.path / "bench/test_models.py").read_text() == (
        ROOT / "bench/test_models.py"
    ).read_text()


def test_init_overwrites_and_shadows_nothing(tmp_path, capsys):
    directory = tmp_path / "user"
    for task in ("tickets", "calibration"):
        (directory / "datasets" / task).mkdir(parents=True)
    for name in ("candidates.yaml", "pyproject.toml", "datasets/tickets/dataset.jsonl"):
        (directory / name).write_text("user")
    before = read_files(directory)
    run_cli(["init", str(directory)])
    after = read_files(directory)
    assert (before.items() <= after.items(), after.keys() - before.keys()) == (
        True,
        {directory / "bench/test_models.py"},
    )
    assert f"exists   {directory / 'candidates.yaml'}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "extra_arguments", [(), ("-n", "2"), ("--modeleval-baseline=baseline", "--modeleval-update-baseline")]
)
def test_plan_counts_the_requests_of_a_run_and_sends_none(project, server, extra_arguments):
    project.write_calibration("s1", "s2", "s3")
    project.write_task("prompt: 'Q: {q}'\nlabel: none\nscorer: {name: judge, rubric: Kind.}", [{"q": "s4"}])
    project.write("bench/test_other.py", "def test_other(): open('ran', 'w')")
    server.script = {'"reply"': "pass", "Q: s4": lambda body: f"seed {body['options']['seed']}"}
    args = "--modeleval-repeats=2", "--modeleval-samples=2", "--modeleval-judge=small:3b", *extra_arguments
    plan = project.run(PLAN, *args)
    assert (plan.status, plan.directory, server.events, (project.path / "ran").exists()) == (0, None, [], False)
    plan.outcome.stdout.fnmatch_lines(["  user: Q: s4", "*calibration*  2 samples, * requests", "Downloads: none"])
    project.run(*args)
    assert f"2 cells and {len(server.chats)} requests" in plan.output


def test_plan_lists_downloads_and_skips_without_starting_a_server(
    initialized_project, monkeypatch, closed_port, tmp_path
):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{closed_port}")
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    manifest = tmp_path / "store/manifests/registry.ollama.ai/library/gemma3/1b-it-q4_K_M"
    manifest.parent.mkdir(parents=True)
    manifest.touch()
    with serve_files() as hub:
        hub.files = build_hub_files(
            MODEL_CONFIG_FILES | {"model.safetensors": b"x"}, "HuggingFaceTB/SmolLM2-360M-Instruct"
        )
        redirect_hub(monkeypatch, hub.url, tmp_path / "hub")
        smoke, tier1, unfiltered = (
            initialized_project.run(PLAN, *args).output for args in (("-m", "smoke"), ("-m", "tier1"), ())
        )
    for download in ("ollama 0.24.0", "llama.cpp 9222", "hf://HuggingFaceTB/SmolLM2-360M-Instruct"):
        assert re.search(rf"\n  {download}( for \S+)?, from ", smoke)
    assert re.findall(r"(\S+), by Ollama", tier1) == ["qwen3:4b-instruct-2507-q4_K_M"]
    assert (unfiltered.count("would be skipped"), "11 cells and 232 requests" in unfiltered) == (2, True)
    assert not any((tmp_path / "cache/servers").iterdir())


def test_plan_fails_on_every_invalid_file_and_on_a_missing_key(project, server):
    project.write_calibration("s1")
    project.write_candidates(f"- {{tag: a, backend: anthropic, endpoint: '{server.url}', api_key_env: NO_KEY}}")
    run = project.run(PLAN)
    assert (run.status, "ERROR: set the environment variable NO_KEY" in run.output) == (1, True)
    project.write("datasets/calibration/dataset.de.jsonl", "{")
    project.write_task("prompt: '{qq}'\nscorer: exact", [{"q": "a", "label": "b"}])
    run = project.run(PLAN)
    assert (run.status != 0, "dataset.de.jsonl:1" in run.output, "'qq' is missing" in run.output) == (True,) * 3


@pytest.mark.parametrize("page", ["tasks", "python", "backends", "chinese-qa"])
def test_examples_in_the_manual_run(initialized_project, server, page, monkeypatch):
    """Save each code block that follows a file name, and run each pytest command against the fake server."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    text = re.sub(r"http://localhost:\d+", server.url, text)
    tags = re.findall(r'(?:--modeleval-(?:model|judge)=|model_name = "|tag: )([^\s"]+)', text)
    server.installed |= {tag: {} for tag in [*tags, "qwen3:4b-instruct-2507-q4_K_M", "gemma3:1b-it-q4_K_M"]}
    server.listed = []
    server.script = {'"reply"': "pass"}
    monkeypatch.setenv("GATEWAY_KEY", "a key")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--modeleval-samples=2")
    command_count = 0
    for name, language, block in re.findall(r"(?:^`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if name:
            initialized_project.write(name, block)
        for line in re.findall(r"^pytest (.*)", block, re.MULTILINE) if language == "sh" else ():
            assert "cloud" not in line  # it would contact a cloud service
            run = Run(
                initialized_project,
                initialized_project.pytester.runpytest_inprocess(
                    *shlex.split(line, comments=True), *DISABLED_PLUGIN_ARGUMENTS
                ),
            )
            assert (run.status, "skipped" in run.output) == (0, False), line
            command_count += 1
    assert command_count
