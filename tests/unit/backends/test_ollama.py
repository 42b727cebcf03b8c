"""The Ollama backend: prompt caches, the MLX runner, contention, and the variables of a managed server."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fake_server import MIB, ScriptedResponse
from project import ROOT
from server_patches import set_ollama_environment, set_server_pid

from pytest_modeleval.backends.ollama import server as ollama_server
from pytest_modeleval.backends.ollama.backend import Ollama
from pytest_modeleval.backends.ollama.contention import ContentionMonitor
from pytest_modeleval.backends.ollama.runner import OllamaRunner
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Request
from pytest_modeleval.core.errors import IsolationError, RunError
from pytest_modeleval.system.memory_monitor import MemoryMonitor
from pytest_modeleval.system.progress import Progress

CANDIDATE = Candidate(tag="tiny:1b", name="tiny")
# Replies with its cached token count, and writes its environment to a file.
MANAGED_PROGRAM = f"""#!{sys.executable} -S
import json, os, sys, threading
sys.path.append("{ROOT / "tests/support"}")
from fake_server import FakeServer
json.dump(dict(os.environ), open(sys.argv[0] + ".json", "w"))
print("the cause", *['level=WARN msg="deprecated option provided" option=typical_p'] * 9, sep="\\n", flush=True)
server = FakeServer(int(os.environ["OLLAMA_HOST"].partition(":")[2]))
server.emulate_ollama_0_40(os.environ.get("FAKE_RUNNER", "llamacpp"), os.environ)
server.script = {{"": lambda _: str(server.cached_count)}}
threading.Event().wait()
"""


@pytest.fixture
def open_model():
    with contextlib.ExitStack() as stack:

        def open_model(candidate=CANDIDATE, **options):
            backend = Ollama(Settings(candidates="unused", datasets="unused", **options), Progress(sys.stderr))
            stack.callback(backend.close)
            model = backend.open_model(candidate, Permission())
            model.load()
            return model

        yield open_model


@pytest.fixture
def program(tmp_path, monkeypatch):
    path = tmp_path / "ollama"
    path.write_text(MANAGED_PROGRAM)
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return path


def send_prompt(model, text="one two three four five six", sampling=frozendict(), **fields):
    return model.generate_reply(Request([{"role": "user", "content": text}], sampling, 100, **fields))


@pytest.mark.parametrize(
    ("version", "variables", "expected_unload_count"),
    [
        ("0.40.26", {}, 1),
        ("0.40.26", {"LLAMA_ARG_CACHE_RAM": "0"}, 0),
        ("0.40.26", {"LLAMA_ARG_CACHE_RAM": "0", "OLLAMA_NUM_PARALLEL": "4"}, 1),
        ("0.30.0", {}, 1),
        ("0.24.0", {}, 0),
        ("0.24.0", {"OLLAMA_NUM_PARALLEL": "4"}, 1),
    ],
)
def test_isolation_reloads_only_if_one_slot_is_not_the_only_cache(
    server, open_model, monkeypatch, version, variables, expected_unload_count
):
    set_ollama_environment(monkeypatch, **variables)
    if version == "0.40.26":
        server.emulate_ollama_0_40(environment=variables)
    server.version = version
    model = open_model(baseline="baseline")
    for _ in range(2):
        send_prompt(model, isolated=True)
    assert server.events.count(("unload", "tiny:1b")) == expected_unload_count


def test_a_model_that_the_user_loaded_is_isolated_and_restored(server, open_model):
    server.emulate_ollama_0_40()
    send_prompt(open_model())
    server.ps |= {"expires_at": "2999-01-01T00:00:00Z", "context_length": 512}
    model = open_model(baseline="baseline")
    send_prompt(model, isolated=True)
    model.unload()
    assert (server.cached_count, server.loaded) == (1, {"tiny:1b"})
    assert server.get_request_bodies("/api/chat")[-1]["options"] == {"num_ctx": 512}


def test_a_failed_unload_is_an_isolation_error(server, open_model, monkeypatch):
    server.version = "0.30.0"  # it reports no cached count
    server.loaded.add("tiny:1b")
    monkeypatch.setattr("pytest_modeleval.backends.servers.ollama_client._UNLOAD_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(
        "pytest_modeleval.backends.servers.ollama_client.OllamaClient.list_loaded_models", lambda _: {"tiny:1b": {}}
    )
    with pytest.raises(IsolationError, match="could not be unloaded"):
        send_prompt(open_model(baseline="baseline"), isolated=True)


@pytest.mark.parametrize("runner", ["llamacpp", "mlx"])
def test_a_cached_prompt_is_not_timed_but_a_cached_prefix_is(server, open_model, runner):
    server.emulate_ollama_0_40(runner)
    model = open_model()
    replies = [send_prompt(model, text) for text in ("a b c d e f g", "a b c x y z", "a b c d e f g")]
    assert [reply.e2e_ms is not None for reply in replies] == [True, True, False]


def test_a_remote_disk_cache_is_an_error_only_with_a_baseline(server, open_model):
    server.emulate_ollama_0_40("mlx")
    model = open_model()
    assert [send_prompt(model, isolated=True).outcome for _ in range(2)] == ["ok", "ok"]
    with pytest.raises(IsolationError, match=r"6 prompt tokens came from its cache; set OLLAMA_KV_CACHE_DISK_SIZE=0"):
        send_prompt(open_model(baseline="baseline"), isolated=True)


def test_a_local_server_with_a_disk_cache_is_replaced_by_a_managed_one(server, open_model, program, monkeypatch):
    server.emulate_ollama_0_40("mlx")
    monkeypatch.setenv("FAKE_RUNNER", "mlx")
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr(ollama_server, "get_executable", lambda _: str(program))
    set_ollama_environment(monkeypatch, OLLAMA_MODELS="/external/store")
    model = open_model(baseline="baseline")
    assert [send_prompt(model, isolated=True).text for _ in range(2)] == ["1", "1"]
    assert json.loads(program.with_suffix(".json").read_text())["OLLAMA_MODELS"] == "/external/store"
    assert server.events == []
    assert not open_model(CANDIDATE.model_copy(update={"endpoint": server.url})).is_managed
    set_ollama_environment(monkeypatch, OLLAMA_MODELS="/external/store", OLLAMA_KV_CACHE_DISK_SIZE="0")
    assert not open_model().is_managed


def test_a_managed_server_has_no_host_cache_and_no_vulkan_on_a_pinned_gpu(open_model, program, monkeypatch):
    monkeypatch.setenv("OLLAMA_IGPU_ENABLE", "1")
    monkeypatch.setenv("LLAMA_ARG_CACHE_RAM", "4096")
    model = open_model(managed=True, gpu="GPU-aa11", baseline="baseline")
    assert [send_prompt(model, isolated=True).text for _ in range(2)] == ["1", "1"]
    expected = {"LLAMA_ARG_CACHE_RAM": "0", "OLLAMA_VULKAN": "0", "OLLAMA_IGPU_ENABLE": "1"}
    assert json.loads(program.with_suffix(".json").read_text()).items() >= expected.items()
    assert model.get_identity().server_settings == {}  # as in an existing baseline
    signature = model.get_signature()
    monkeypatch.delenv("OLLAMA_IGPU_ENABLE")
    assert model.get_signature() != signature
    assert model._server.managed_server._read_log_tail().endswith("The server's log ends:\nthe cause")


@pytest.mark.parametrize(("variables", "expected_mb"), [({}, 110), ({"LLAMA_ARG_CACHE_RAM": "0"}, 900)])
def test_peak_ram_excludes_the_growth_of_the_host_cache(server, open_model, monkeypatch, variables, expected_mb):
    server.emulate_ollama_0_40(environment=variables)
    set_ollama_environment(monkeypatch, **variables)
    usage = SimpleNamespace(rss=100 * MIB)
    process = SimpleNamespace(pid=1, memory_info=lambda: usage)
    with MemoryMonitor(replace(open_model().get_runtime_state(), processes=[process]), None) as monitor:
        for rss_mb in (110, 900):
            usage.rss = rss_mb * MIB
            monitor.read_usage()
    memory = monitor.read_usage()
    assert (memory.ram_peak_mb, "ram_peak_method" in memory.methods) == (expected_mb, not variables)


def test_num_ctx_is_enforced_on_mlx(server, open_model):
    server.emulate_ollama_0_40("mlx")
    server.script = {"": ScriptedResponse(tokens=10)}
    model = open_model(CANDIDATE.model_copy(update={"num_ctx": 30}))
    # The template adds 4 tokens.
    replies = [send_prompt(model, f"w{word_count} " * word_count) for word_count in (16, 17, 26)]
    assert [reply.outcome for reply in replies] == ["ok", "out_of_tokens", "too_long"]
    assert [reply.e2e_ms is not None for reply in replies] == [True, False, False]
    state = model.get_runtime_state()
    assert (state.num_ctx, ["MLX runner" in note for note in state.notes]) == (30, [True])


@pytest.mark.parametrize(
    ("details", "version", "parallel", "expected_count"),
    [
        ({"family": "qwen35"}, (0, 24, 0), "4", 1),
        ({"family": "lfm2", "runner": "ggml"}, (0, 40, 14), "4", 1),
        ({"family": "qwen35", "runner": "ggml"}, (0, 40, 15), "4", 4),
        ({"family": "llama"}, (0, 24, 0), "4", 4),
        ({"runner": "llamacpp"}, (0, 40, 26), "", 1),
        ({"runner": "mlx"}, (0, 40, 26), "", None),
        ({"runner": "mlx"}, (0, 40, 26), "0", None),
        ({"format": "safetensors"}, (0, 35, 1), "4", 1),
    ],
)
def test_the_slot_count_depends_on_the_version_and_the_runner(details, version, parallel, expected_count):
    runner = OllamaRunner.detect({"details": details}, version, {"OLLAMA_NUM_PARALLEL": parallel})
    assert runner.slot_count == expected_count


@pytest.mark.parametrize(("family", "expected_count"), [("qwen35", 1), ("llama", 4)])
def test_a_managed_server_is_not_restarted_for_slots_that_it_ignores(
    server, open_model, monkeypatch, family, expected_count
):
    server.version, server.installed["tiny:1b"] = "0.24.0", {"details": {"family": family}}
    monkeypatch.setattr("pytest_modeleval.backends.ollama.model.estimate_max_slots", lambda *_: 4)
    model = open_model()
    model.is_managed = True
    assert model.get_max_slots(8) == expected_count


def test_runner_processes_are_matched_by_path_link_or_name(server, open_model, monkeypatch, tmp_path):
    blob, link = tmp_path / "blob", tmp_path / "model-00001-of-00002.gguf"
    blob.touch()
    link.hardlink_to(blob)
    set_server_pid(monkeypatch, os.getpid())
    server.loaded.add("small:3b")
    with contextlib.ExitStack() as stack:
        pids = {}
        for argument in ("/blobs/ours", "tiny:1b", str(link)):
            command = ["/bin/sh", "-c", "echo; read line", "runner", "--model", argument, "--port", "1"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            process.stdout.readline()
            pids[argument] = process.pid
        for runner, argument in (("llamacpp", "/blobs/ours"), ("mlx", "tiny:1b")):
            server.emulate_ollama_0_40(runner)
            model = open_model(CANDIDATE.model_copy(update={"endpoint": server.url}))
            assert model.get_runtime_state().pids & set(pids.values()) == {pids[argument]}
        server.emulate_ollama_0_40()
        server.shown["modelfile"] = f"FROM {blob}"
        assert open_model().get_runtime_state().pids & set(pids.values()) == {pids[str(link)]}
        server.shown["modelfile"] = "FROM /blobs/copied"
        assert open_model().get_runtime_state().pids == set()
        server.loaded.remove("small:3b")
        assert open_model().get_runtime_state().pids >= set(pids.values())


def test_both_manifest_directories_are_searched(tmp_path):
    for name in (
        "manifests/registry.ollama.ai/library/old/1b",
        "manifests-v2/ollama.com/library/new/latest",
        "manifests-v2/ollama.com/me/mine/q4",
        "manifests-v2/box%3A5000/team/model/v1",
    ):
        path = tmp_path / "store" / name
        path.parent.mkdir(parents=True)
        path.touch()
    tags = ["old:1b", "new", "me/mine:q4", "box:5000/team/model:v1"]
    assert list(filter(ollama_server.is_stored, [*tags, "new:2b", "mine:q4"])) == tags


@pytest.mark.parametrize(
    ("version", "variables", "can_unload", "expected"),
    [
        ("0.24.0", {}, False, True),
        ("0.24.0", {"OLLAMA_NUM_PARALLEL": "4"}, True, True),
        ("0.24.0", {"OLLAMA_NUM_PARALLEL": "4"}, False, False),
        ("0.24.0", None, True, False),  # the slot count is unknown
        ("0.30.0", {}, False, False),
        ("0.33.3", None, False, True),
    ],
)
def test_a_prompt_is_timed_again_only_if_it_was_evicted_or_a_cache_hit_is_reported(
    server, open_model, monkeypatch, version, variables, can_unload, expected
):
    server.version = version
    if variables is not None:
        set_ollama_environment(monkeypatch, **variables)
    model = open_model()
    monkeypatch.setattr(model._api, "unload_model", lambda _: can_unload)
    send_prompt(model)
    send_prompt(model, isolated=True)
    assert model.allows_retiming == expected


def test_think_and_sampling_come_from_each_request(server, open_model):
    model = open_model(Candidate(tag="tiny:1b", name="tiny", think="high", options={"temperature": 2}))
    send_prompt(model, sampling={"temperature": 0})
    send_prompt(model, sampling={"temperature": 1}, think="low")
    assert [(body["think"], body["options"]["temperature"]) for body in server.chats] == [(False, 0), ("low", 1)]
    assert "high" not in [body.get("think") for body in server.get_request_bodies("/api/chat")]


def test_an_unsupported_think_level_fails_only_its_request(server, open_model):
    server.emulate_ollama_0_40()
    model = open_model(CANDIDATE.model_copy(update={"think": "medium"}))
    with pytest.raises(RunError, match=r"does not support `think: medium`.*false, low, high"):
        send_prompt(model, think="medium")
    assert server.chats == []
    assert send_prompt(model, think="low").outcome == "ok"


@pytest.mark.parametrize(
    ("version", "is_supported"), [("0.9.6", False), ("0.12.5", False), ("0.12.10", True), ("0.0.0", True)]
)
def test_a_version_that_would_truncate_prompts_is_rejected(server, open_model, version, is_supported):
    server.version = version
    with contextlib.nullcontext() if is_supported else pytest.raises(RunError, match=r"upgrade it to 0\.12\.6"):
        send_prompt(open_model())
    assert bool(server.chats) == is_supported


def test_the_contention_monitor_counts_each_reload_once_under_threads():
    monitor = ContentionMonitor("tiny:1b")
    monitor.set_reference_wait(0)

    def record_reload(index):
        assert monitor.detect_reload(60)
        monitor.record_loaded_models({f"other:{index}": {}})
        return monitor.pop_warnings(has_timed_requests=True)

    with ThreadPoolExecutor(8) as executor:
        warnings = [*warnings for warnings in executor.map(record_reload, range(400))]
    assert sum(int(warning.split()[0]) for warning in warnings if "waited" in warning) == 400
    assert sum(warning.count("other:") for warning in warnings) == 400


@pytest.mark.parametrize(
    ("value", "expected_url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("box", "http://box:11434"),
        ("box:1", "http://box:1"),
        (":1", "http://127.0.0.1:1"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("[::1]", "http://[::1]:11434"),
        ("::", "http://[::1]:11434"),
        ("http://box", "http://box"),
        (" https://box/ollama/ ", "https://box/ollama"),
    ],
)
def test_ollama_host_is_parsed_as_ollama_parses_it(value, expected_url):
    assert ollama_server.parse_ollama_host(value) == expected_url
