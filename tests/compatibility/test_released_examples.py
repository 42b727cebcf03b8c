"""The commands and files in the manual of release a1e4744 still work, on the fake server."""

import re
import shlex
import subprocess

import pytest
from command_line import run_cli
from project import DISABLED_PLUGIN_ARGUMENTS, ROOT, Run
from released_project import RELEASES_DIRECTORY

RELEASE = "a1e4744"
FILE_PAGES = ["docs/tasks.md", "docs/python.md", "docs/backends.md", "docs/chinese-qa.md"]
COMMAND_PAGES = ["README.md", *(f"docs/{name}.md" for name in ("cache", "choosing", "gate", "options", "report"))]
#: The tests of the smoke tier and of the mobile set run these, since they need downloads.
DOWNLOADING_COMMAND_PATTERN = re.compile(r"-m smoke|tasks=mobile|^pytest tests")
CANDIDATES = """
- {tag: 'gemma3:1b-it-q4_K_M', tier: 1}
- {tag: 'qwen3:4b-instruct-2507-q4_K_M', tier: 2}
"""


def read_released_page(name, server):
    process = subprocess.run(["git", "show", f"{RELEASE}:{name}"], cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    text = re.sub(r"http://localhost:\d+", server.url, process.stdout)
    tags = re.findall(r'(?:--modeleval-(?:model|judge)=|model_name = "|tag: )([^\s",]+)', text)
    server.installed |= {tag: {} for tag in [*tags, "qwen3:4b-instruct-2507-q4_K_M", "gemma3:1b-it-q4_K_M"]}
    server.listed = []
    return text


def run_pytest_command(project, command):
    arguments = shlex.split(command, comments=True)[1:]
    run = Run(project, project.pytester.runpytest_inprocess(*arguments, *DISABLED_PLUGIN_ARGUMENTS))
    assert (run.status, "skipped" in run.output) == (0, False), command


@pytest.mark.parametrize("page", FILE_PAGES)
def test_the_released_task_hook_and_backend_examples_run(pytester, project, server, monkeypatch, page):
    """Each block under a file's name is saved, and each pytest command is run."""
    text = read_released_page(page, server)
    for name in ("candidates.yaml", "pytest.ini", "bench/test_models.py"):
        (project.path / name).unlink()
    assert run_cli(["init"]) == 0
    server.script = {'"reply"': "pass"}
    monkeypatch.setenv("GATEWAY_KEY", "a key")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--modeleval-samples=2")
    commands = []
    for name, language, block in re.findall(r"(?:^`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if name:
            project.write(name, block)
        for command in re.findall(r"^pytest .*", block, re.MULTILINE) if language == "sh" else ():
            assert "cloud" not in command  # it would leave this machine
            run_pytest_command(project, command)
            commands.append(command)
    assert commands


def test_the_released_commands_and_test_functions_run(project, server):
    text = "\n".join(read_released_page(page, server) for page in COMMAND_PAGES)
    project.write_candidates(CANDIDATES)
    project.write_calibration("s1")
    for name in ("dataset.jsonl", "labels.jsonl"):
        content = (RELEASES_DIRECTORY / "project/datasets/entity_extraction" / name).read_text()
        project.write(f"datasets/entity_extraction/{name}", content)
    (test_functions,) = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    project.write("example/test_own.py", test_functions.replace("< 500", "> 0"))  # no limit on elapsed time
    run_pytest_command(project, "pytest example -m tier1")
    for name in ("2027-01-04_101500", "new"):
        project.run("-m", "tier1", f"--modeleval-output=results/{name}", "--modeleval-csv=laptop.csv")

    lines = re.findall(r"^(?:pytest|modeleval (?!init)).*", text, re.MULTILINE)
    commands = dict.fromkeys(re.sub(r"\s+#.*", "", line) for line in lines if line.startswith(("pytest ", "modeleval")))
    assert len(commands) > 20
    for command in commands:
        if command.startswith("modeleval"):
            assert run_cli(shlex.split(command)[1:]) == 0, command
        elif not DOWNLOADING_COMMAND_PATTERN.search(command):
            # A limit of 60 s in place of 20%, so that the machine's load cannot fail it.
            run_pytest_command(project, command.replace("median:20%", "median:60"))
