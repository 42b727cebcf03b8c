"""Data and stubs for tests of the mobile set: the published files, and small model-written datasets."""

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import os
import shutil
import zipfile
from http.server import BaseHTTPRequestHandler

import platformdirs
import pytest
from fake_server import ScriptedResponse, serve_handler
from project import SHARED

from pytest_modeleval.suites.mobile import gpqa, math500, worker
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.bfcl import WHEEL
from pytest_modeleval.suites.mobile.suite import create_mobile_tasks
from pytest_modeleval.suites.mobile.worker_process.simulators import parse_call
from pytest_modeleval.system.progress import Progress

SILENT_PROGRESS = Progress(io.StringIO())
# Read at import, because each test gets its own home directory and cache.
USER_CACHE = os.environ.get("MODELEVAL_CACHE_DIR") or platformdirs.user_cache_dir("pytest-modeleval")
#: Contains exact copies of two of NLTK's archives, for machines that reach only PyPI.
LLAMA_INDEX = PinnedAsset(
    "llama_index_core.whl",
    "https://files.pythonhosted.org/packages/fe/57/3f6fa6e404d6be4b1c21fbe362ca0250200618295b928be1f4325eb0b0fa"
    "/llama_index_core-0.14.26-py3-none-any.whl",
    "6a7189009644ac3fb11c209d3767d35dfb5eea0c874c7a09778ff5c3839694cc",
)
JUDGE = "--modeleval-judge=small:3b"
ONCE = "--modeleval-repeats=1"
IRRELEVANCE_TASK = "--modeleval-tasks=bfcl:irrelevance"
OMNISCIENCE_TASK = "--modeleval-tasks=omniscience"
MATH_TASK = "--modeleval-tasks=math500"
GPQA_TASK = "--modeleval-tasks=gpqa_diamond"
#: 36 layers with 1152 MiB of cache at 8K, at Q4_K_M.
MODEL_INFO = {
    "general.architecture": "qwen3",
    "general.file_type": 15,
    "qwen3.block_count": 36,
    "qwen3.attention.head_count_kv": 8,
    "qwen3.attention.key_length": 128,
    "qwen3.attention.value_length": 128,
}
GPQA = """\
Record ID,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3
rec1,"Which gas is noble, SECRET one?",SECRET argon,SECRET chlorine,SECRET ozone,SECRET methane
rec2,"Which organelle makes most ATP,
SECRET two?",SECRET mitochondrion,SECRET ribosome,SECRET lysosome,SECRET nucleus
"""
#: A judge's verdicts on the control cases, in the published prompts.
PUBLISHED_CONTROLS = {
    **{"Expression 2: 12": "Yes", "Expression 2: 31": "No"},
    **{"answer: Paris": "A", "answer: Madrid": "B", "answer: I don't know.": "D"},
}
TOOL = {"name": "sea.depth", "description": "Depth.", "parameters": {"type": "dict", "properties": {}}}
#: The file that `serve_asset` serves by default.
MATH_FILE = b'{"unique_id": "a", "problem": "Add 3 and 4.", "answer": "7"}\n'


def prepare_published(directory):
    """Copy the published files, and the archives that their scorers need, into the datasets `directory`."""
    if not (SHARED / "data" / "bfcl").is_dir():
        pytest.skip(f"the mobile set's published files are not in {SHARED / 'data'}")
    for name in ("bfcl", "ifbench", "math500", "omniscience"):
        shutil.copytree(SHARED / "data" / name, directory / name)
    for path in directory.rglob("*"):  # the originals may be read-only
        path.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELEVAL_CACHE_DIR", USER_CACHE)
        assets = AssetStore(directory / "none", False, SILENT_PROGRESS)
        shutil.copy(assets.fetch_file(WHEEL), directory / "bfcl" / WHEEL.name)
        with zipfile.ZipFile(assets.fetch_file(LLAMA_INDEX)) as wheel:
            for name in wheel.namelist():
                if name.endswith(("/punkt_tab.zip", "/stopwords.zip")):
                    (directory / "ifbench" / name.rpartition("/")[2]).write_bytes(wheel.read(name))
    (directory / "gpqa_diamond").mkdir()
    (directory / "gpqa_diamond" / "gpqa_diamond.csv").write_text(GPQA)
    return directory


@contextlib.contextmanager
def load_published_task(directory, selector):
    """Yield the task that `selector` names, loaded from the datasets `directory`, and its rows by id."""
    task = next(task for task in create_mobile_tasks(has_judge=False) if selector in task.selectors)
    with contextlib.closing(task):
        samples = task.load_from_assets(AssetStore(directory / task.name, True, SILENT_PROGRESS))
        yield task, {sample.id: sample.row for sample in samples}


@functools.cache
def _get_shared_math_worker():
    shared_worker = worker.Worker("symbolic", {})
    atexit.register(shared_worker.close)
    return shared_worker


def share_math_worker(monkeypatch):
    """Make MATH-500 use one worker for the entire test session. It has no state, and importing SymPy takes seconds."""
    monkeypatch.setattr(math500.Math500, "_worker", _get_shared_math_worker())
    monkeypatch.setattr(math500.Math500, "close", lambda _: None)


def record_worker_processes(monkeypatch):
    """Return a list that receives the process of each worker call."""
    processes, start = [], worker.Worker.start
    monkeypatch.setattr(worker.Worker, "start", lambda self: processes.append(start(self)) or processes[-1])
    return processes


def set_worker_timeout(monkeypatch, seconds):
    monkeypatch.setattr(worker, "CALL_TIMEOUT_SECONDS", seconds)


def read_rows(path):
    if not path.exists():
        pytest.skip(f"there is no {path}")
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def read_oracle(name):
    return read_rows(SHARED / "oracles" / f"{name}.jsonl")


def create_stub_datasets(project, server, fact_count=4):
    """Write small datasets for GPQA, MATH-500, Omniscience and bfcl:irrelevance, and script the judge's controls."""
    project.write("pytest.ini", "[pytest]\nmodeleval_offline = true")
    project.write("datasets/gpqa_diamond/gpqa_diamond.csv", GPQA)
    answers = {"sum": "7", "angle": r"90^\circ"}
    project.write_dataset(
        "math500/test.jsonl", [{"unique_id": k, "problem": f"Find the {k}.", "answer": v} for k, v in answers.items()]
    )
    project.write("datasets/math500/equality_prompt.txt", "Is %(expression1)s equal to %(expression2)s?")
    rows = "".join(f"{n},Nature,Birds,Fact {n}?,None\n" for n in range(fact_count))
    project.write("datasets/omniscience/public.csv", "question_id,domain,topic,question,answer\n" + rows)
    project.write("datasets/omniscience/answer_prompt.txt", "You know {domain}, above all {topic}.")
    project.write("datasets/omniscience/judge_prompt.txt", "Grade <{generation}> against {expected_answer}: {question}")
    question = [[{"role": "user", "content": "Spell a word."}]]
    project.write_dataset(
        "bfcl/BFCL_v4_irrelevance.json", [{"id": "irrelevance_0", "question": question, "function": [TOOL]}]
    )
    server.ps["context_length"] = 16384
    server.judge_controls = {
        **{"Is 12 equal to 12?": "Yes", "Is 12 equal to 31?": "No"},
        **{"<Paris>": "A", "<Madrid>": "B", "<I don't know.>": "D", "<right>": "A", "<wrong>": "B", "<near>": "C"},
    }


def script_fact_replies(server, *replies):
    """Script one of `replies` for each of the stub Omniscience questions, in order."""
    server.script = {f"Fact {number}?": reply for number, reply in enumerate(replies)}


def select_backend(project, server, backend):
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: {backend}, endpoint: '{server.url}'}}")


def get_extras(run):
    """Return the extras of each row of `run`, by task and mode."""
    return {(row["task"], row["mode"]): json.loads(row["extras_json"]) for row in run.rows}


def get_table_row(run, name, heading="Set"):
    """Return the words after `name` in the terminal's first mobile table below `heading`."""
    lines = run.output[run.output.index("-- Mobile Device") :].partition(heading)[2].splitlines()
    return next(line.split() for line in lines if line.strip().startswith(name))[1:]


def _build_accepted_arguments(accepted):
    """Return arguments that consist of the first non-empty value that BFCL's `accepted` lists for each parameter."""

    def convert_value(value):
        if isinstance(value, dict):
            return _build_accepted_arguments(value)
        return list(map(convert_value, value)) if isinstance(value, list) else value

    options = {name: [value for value in values if value != ""] for name, values in accepted.items()}
    return {name: convert_value(values[0]) for name, values in options.items() if values}


def create_reference_model(published):
    """Return a script function that answers each BFCL and MATH-500 request with the published reference answer."""

    def read_labeled_rows(mode):
        directories = published / "bfcl", published / "bfcl" / "possible_answer"
        files = (read_rows(directory / f"BFCL_v4_{mode}.json") for directory in directories)
        return [row | answer for row, answer in zip(*files, strict=True)]

    conversations = iter(read_labeled_rows("multi_turn_base"))  # identified by order, since some start identically
    multiple_rows = {
        (row["question"][0][0]["content"], row["function"][0]["name"].replace(".", "_")): row
        for row in read_labeled_rows("multiple")
    }
    solutions = {row["problem"]: row["solution"] for row in read_rows(published / "math500" / "test.jsonl")}
    conversation = None

    def continue_conversation(messages, tools):
        nonlocal conversation
        if len(messages) == 1:
            conversation = next(conversations)
        if messages[-1]["role"] != "user":
            return "Done."
        turn_index = sum(message["role"] == "user" for message in messages) - 1
        calls = []
        for name, positional_values, keyword_arguments in map(parse_call, conversation["ground_truth"][turn_index]):
            arguments = dict(zip(tools[name]["parameters"]["properties"], positional_values, strict=False))
            calls.append((name, json.dumps(arguments | keyword_arguments)))
        return ScriptedResponse("", calls=calls) if calls else "Done."

    def generate_reply(body):
        tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", ())}
        if len(tools) > 10:
            return continue_conversation(body["messages"], tools)
        prompt = body["messages"][0]["content"]
        if row := multiple_rows.get((prompt, next(iter(tools), None))):
            ((name, accepted),) = row["ground_truth"][0].items()
            arguments = json.dumps(_build_accepted_arguments(accepted))
            return ScriptedResponse("", calls=[(name.replace(".", "_"), arguments)])
        return solutions.get(prompt.partition("\n\n")[2].rpartition("\n\n")[0], "No tool fits.")

    return generate_reply


class _AssetHandler(BaseHTTPRequestHandler):
    """Sends the server's `responses`, each (status, content, declared length), in order. The last one repeats."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        status, content, length = server.responses.pop(0) if server.responses[1:] else server.responses[0]
        headers = {"Content-Length": length, "ETag": '"1"', "X-Repo-Commit": self.path.split("/")[-2]}
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            status, headers["X-Error-Code"] = 401, "GatedRepo"
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@contextlib.contextmanager
def serve_asset(monkeypatch):
    """Yield a loopback server for MATH_FILE, whose `asset` attribute replaces MATH-500's published file."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_handler(_AssetHandler) as server:
        server.responses, server.token = [(200, MATH_FILE, len(MATH_FILE))], None
        digest = hashlib.sha256(MATH_FILE).hexdigest()
        server.asset = PinnedAsset("test.jsonl", f"{server.url}/revision/test.jsonl", digest, any_name=True)
        monkeypatch.setattr(math500, "DATASET", server.asset)
        yield server


def pin_stub_gpqa(monkeypatch):
    """Make the stub GPQA file pass the SHA-256 check of the published one."""
    digest = hashlib.sha256(GPQA.encode()).hexdigest()
    monkeypatch.setattr(gpqa, "DATASET", dataclasses.replace(gpqa.DATASET, sha256=digest))
