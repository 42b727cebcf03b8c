"""What the package imports, ships and connects to."""

import ast
import importlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
import zipfile
from unittest import mock

import psutil
import pytest
from project import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGE = "pytest_modeleval"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py"))
}
UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
UNIX_NAMES = {
    os: "fork getuid geteuid getpgid killpg setsid nice uname sysconf statvfs sched_getaffinity O_NONBLOCK O_CLOEXEC",
    signal: "SIGKILL SIGALRM SIGHUP SIGPIPE SIGSTOP SIGCHLD SIGUSR1 alarm setitimer pthread_kill",
    socket: "AF_UNIX MSG_DONTWAIT TCP_QUICKACK",
    psutil: "RLIMIT_AS",
}


def list_imports(module):
    """Yield the full name of everything that `module` imports, inside functions too."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imported():
    return {module: set(list_imports(module)) for module in FILES}


def list_root_packages(imported):
    return {name.partition(".")[0] for names in imported.values() for name in names}


def parse_distribution_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_integration_tests_use_nothing_internal():
    paths = sorted((ROOT / "tests/integration").glob("*.py"))
    assert paths
    assert [path.name for path in paths if re.search(rf"(import|from) {PACKAGE}\b|{PACKAGE}\.", path.read_text())] == []


def test_what_is_imported_is_what_is_declared(imported):
    providers = importlib.metadata.packages_distributions()
    third_party_names = (
        list_root_packages(imported) - sys.stdlib_module_names - {PACKAGE, "pydantic_core"}
    )  # pydantic pins its core
    used = {parse_distribution_name(providers[name][0]) for name in third_party_names} | {
        "pytest-benchmark"
    }  # through its fixture
    assert used == set(
        map(parse_distribution_name, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["mobile"])
    )


def test_every_dependency_has_a_lower_bound():
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    unbounded = [
        entry for group in groups for entry in group if not re.fullmatch(r"[\w-]+[>=]=[\d.]+(,<[\d.]+)?", entry)
    ]
    assert unbounded == ["pytest-modeleval[mobile]"]


def test_every_module_loads_without_what_only_unix_has(imported, monkeypatch):
    assert not UNIX_MODULES & list_root_packages(imported)
    for name in ("nltk", "math_verify"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    for module in FILES:  # first as it is, since libraries on this system do use those names
        if ".worker_process." not in module:
            importlib.import_module(module)
    with monkeypatch.context() as patch:
        for owner, names in UNIX_NAMES.items():
            for name in names.split():
                patch.delattr(owner, name, raising=False)
        for module in FILES:
            spec = importlib.util.find_spec(module)
            spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_the_wheel_has_the_package_and_its_data_and_no_gated_file(tmp_path):
    source = tmp_path / "source"
    for name in (PACKAGE, "datasets"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "gpqa_diamond"))
    expected_names = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    (source / "datasets/gpqa_diamond").mkdir()
    (source / "datasets/gpqa_diamond/gpqa_diamond.csv").touch()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        names = {name.replace(f"{PACKAGE}/_datasets/", "datasets/") for name in wheel.namelist()}
    assert {name for name in names if ".dist-info/" not in name} == expected_names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


CONNECTION_RECORDER = """
import atexit, pathlib, sys

addresses = set()

def record_connection(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        addresses.add("{}:{}".format(*arguments[1]) if isinstance(arguments[1], tuple) else repr(arguments[1]))
    elif event.startswith(("socket.getaddrinfo", "socket.gethostby", "socket.getnameinfo")):
        addresses.add(str(arguments[0]))

sys.addaudithook(record_connection)
atexit.register(lambda: pathlib.Path("addresses").write_text(" ".join(addresses)))
"""


def test_an_offline_run_connects_only_to_its_server(project, server, monkeypatch):
    """With the packaged tasks, jieba among their scorers, and three models that would need a download."""
    project.write("connection_recorder.py", CONNECTION_RECORDER)
    project.write_candidates(
        """
        - {tag: 'tiny:1b', tier: smoke}
        - {tag: 'absent:1b', tier: smoke}
        - {tag: hub, source: 'hf://nobody/nothing', tier: smoke}
        - {tag: local, backend: llama.cpp, source: 'hf://nobody/nothing/model.gguf', tier: smoke}
        """
    )
    server.installed["embedder:latest"] = {}
    server.pullable["absent:1b"] = 1
    monkeypatch.setenv("HF_HOME", str(project.path / "hub"))
    monkeypatch.setenv("HF_ENDPOINT", server.url.replace("127.0.0.1", "localhost"))
    options = "offline", "embed-model=ollama:embedder", "samples=1", "languages=en,zh"
    run = project.run_in_subprocess(
        "-p", "connection_recorder", "-m", "smoke", "-W", "error", *(f"--modeleval-{option}" for option in options)
    )
    run.outcome.assert_outcomes(passed=11, errors=33, warnings=0)
    assert set((project.path / "addresses").read_text().split()) == {"127.0.0.1", server.url.removeprefix("http://")}
    assert not server.get_request_bodies("/api/pull")
