"""Runs on several endpoints, GPUs and hosts with pytest-xdist."""

import getpass
import html
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from fake_server import FakeServer
from project import ROOT
from worker_probe import install_probe, read_assignments, simulate_gpus

SSHD = Path("/usr/sbin/sshd")


@pytest.fixture(autouse=True)
def _simulate_gpus(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    simulate_gpus(monkeypatch)


@pytest.fixture
def second_server():
    server = FakeServer()
    yield server
    server.stop()


@pytest.fixture
def crashing_project(project):
    """Return a project with two models in three languages. One of its six cells crashes its worker."""
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    for language in (None, "de", "fr"):
        project.write_calibration("s1", language=language)
    install_probe(project)
    return project


def list_requested_models(server):
    return list(dict.fromkeys(body["model"] for body in server.chats))


def read_metadata(run):
    return json.loads((run.directory / "run.json").read_text())


def test_each_worker_has_an_endpoint_and_a_gpu_that_its_replacement_inherits(crashing_project, server, second_server):
    barrier = threading.Barrier(2, timeout=60)  # it breaks unless both servers have a request at the same time

    def block_first_request(fake_server):
        def respond(_):
            fake_server.script["s1"] = "yes"
            barrier.wait()
            return "yes"

        fake_server.script = {"s1": respond}

    block_first_request(server)
    block_first_request(second_server)

    run = crashing_project.run("-n", "auto", f"--modeleval-endpoint={server.url}, {second_server.url}")

    run.outcome.assert_outcomes(passed=5, errors=1)
    assert (barrier.broken, "2 workers" in run.output) == (False, True)
    run_id = read_metadata(run)["run_id"]
    expected = {(run_id, server.url, "GPU-aa11"), (run_id, second_server.url, "GPU-bb22")}
    assert read_assignments(crashing_project) == expected
    assert sorted(map(list_requested_models, (server, second_server))) == [["small:3b"], ["tiny:1b"]]
    assert read_metadata(run)["options"]["endpoints"] == [server.url, second_server.url]
    assert [(row["model_tag"], row["language"]) for row in run.rows if row["error"]] == [("tiny:1b", "de")]
    assert '"result": "Error"' in html.unescape(run.page)


def test_run_without_workers_uses_the_first_endpoint_and_a_listed_judge_keeps_its_own(project, server, second_server):
    project.write_candidates(f"- tag: tiny:1b\n- {{tag: 'small:3b', endpoint: '{server.url}'}}")
    project.write_task("prompt: '{q}'\nlabel: none\nscorer: {name: judge, rubric: It is kind.}", [{"q": "Hello"}])
    server.script = {"": "pass"}
    options = (f"--modeleval-endpoint={second_server.url},{server.url}", "--modeleval-judge=small:3b")
    assert project.run("--modeleval-model=tiny:1b", *options).status == 0
    assert (list_requested_models(second_server), list_requested_models(server)) == (["tiny:1b"], ["small:3b"])


def test_invalid_endpoint_in_a_list_is_rejected_without_printing_its_password(project, server, closed_port):
    run = project.run(f"--modeleval-endpoint={server.url},http://me:hunter2@127.0.0.1:{closed_port}")
    run.outcome.stdout.fnmatch_lines(["*--modeleval-endpoint: a URL must not contain a password*"])
    assert ("hunter2" in run.output, server.requests) == (False, [])


@pytest.mark.parametrize(
    ("arguments", "variables", "worker_count"),
    [
        ((), {"CUDA_VISIBLE_DEVICES": "0,2"}, 2),
        ((), {"PYTEST_XDIST_AUTO_NUM_WORKERS": "5"}, 5),
        (("-k", "test_unit"), {}, 7),
    ],
)
def test_auto_counts_gpus_only_for_cells(project, monkeypatch, arguments, variables, worker_count):
    project.write_calibration("s1")
    project.write("bench/test_unit.py", "def test_unit(): pass")
    project.write(
        "conftest.py",
        """
        import os, pytest

        def pytest_xdist_auto_num_workers():
            return int(os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", 7))

        def pytest_xdist_setupnodes(specs):
            pytest.exit(f"{len(specs)} would start")
        """,
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert f"{worker_count} would start" in project.run("-n", "logical", *arguments).output


@pytest.fixture
def ssh_config(tmp_path):
    """Start an sshd on loopback, and yield a client configuration that maps every host name to it."""
    if not SSHD.exists():
        pytest.skip(f"there is no {SSHD}; install openssh-server")
    if os.geteuid() == 0:  # as root, sshd needs this directory, which its service would create
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    files = {
        "known_hosts": [f"test_host {(tmp_path / 'host.pub').read_text()}"],
        "sshd_config": [
            *(f"ListenAddress 127.0.0.1:{port}", f"HostKey {tmp_path}/host", f"AuthorizedKeysFile {tmp_path}/user.pub"),
            *("PidFile none", "StrictModes no", "PermitUserRC no", "AuthenticationMethods publickey"),
        ],
        "ssh_config": [
            *(
                "HostName 127.0.0.1",
                f"Port {port}",
                f"User {getpass.getuser()}",
                "HostKeyAlias test_host",
                "BatchMode yes",
            ),
            *(f"IdentityFile {tmp_path}/user", "IdentitiesOnly yes", "IdentityAgent none"),
            *(f"UserKnownHostsFile {tmp_path}/known_hosts", "GlobalKnownHostsFile none"),
        ],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    with subprocess.Popen([SSHD, "-D", "-e", "-f", tmp_path / "sshd_config"], stderr=subprocess.PIPE) as sshd:
        try:
            first_line = sshd.stderr.readline()
            assert b"Server listening" in first_line, first_line
            yield tmp_path / "ssh_config"
        finally:
            sshd.terminate()


def test_ssh_hosts_give_one_csv_and_one_report_and_a_crash_fails_one_cell(crashing_project, server, ssh_config):
    def build_tx_argument(host_name):
        variables = {
            "OLLAMA_HOST": server.url.removeprefix("http://"),
            "MODELEVAL_CACHE_DIR": os.environ["MODELEVAL_CACHE_DIR"],
            "HOST_NAME": host_name,
        }
        python = f"env PYTHONPATH={ROOT} {sys.executable}"  # this checkout, whichever one is installed
        spec = [f"ssh={host_name}", f"ssh_config={ssh_config}", f"python={python}", f"chdir={crashing_project.path}"]
        return "--tx=" + "//".join(spec + [f"env:{key}={value}" for key, value in variables.items()])

    run = crashing_project.run(build_tx_argument("alpha"), build_tx_argument("beta"))

    run.outcome.assert_outcomes(passed=5, errors=1)
    placements = {(row["model_tag"], row["host"]) for row in run.rows if row["accuracy"]}
    assert (len(run.rows), len(placements), {host for _, host in placements}) == (6, 2, {"alpha", "beta"})
    assert read_assignments(crashing_project) == {(read_metadata(run)["run_id"], None, None)}
    versions = {host["name"]: host["server_versions"] for host in read_metadata(run)["other_hosts"]}
    assert versions == {"alpha": {"ollama": ["0.99.0"]}, "beta": {"ollama": ["0.99.0"]}}
    assert "pytest ran on alpha" in run.page
    assert "pytest ran on beta" in run.page
    assert "Add your --tx options" in run.output


def test_worker_with_another_plugin_version_rejects_the_run(project, server):
    project.write(
        "conftest.py",
        """
        import pytest

        @pytest.hookimpl(trylast=True)
        def pytest_configure_node(node):
            node.workerinput["modeleval_version"] = "0.0.1"
        """,
    )
    run = project.run("--tx=popen")
    assert "was started with 0.0.1" in run.output
    assert (run.directory, server.requests) == (None, [])


def test_tx_with_n_is_rejected_because_xdist_would_ignore_it(project):
    run = project.run("--tx=popen", "-n", "2")
    assert (run.status, "-n starts only local workers" in run.output) == (4, True)


def test_embedder_on_the_endpoint_of_a_worker_is_rejected(project, server, closed_port):
    project.write_calibration("s1")
    options = f"--modeleval-endpoint={server.url},127.0.0.1:{closed_port}", "--modeleval-backend=openai-compat"
    run = project.run("-n", "1", *options, "--modeleval-embed-model=ollama:small:3b")
    assert ("would run during timed requests" in run.output, server.chats) == (True, [])
