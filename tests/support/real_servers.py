"""Helpers for tests on real Ollama and llama-server. Servers and models are downloaded once, into the user's cache."""

import io
import os
import time
from pathlib import Path

import huggingface_hub.constants
import platformdirs
import psutil

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.system.huggingface import configure_hub
from pytest_modeleval.system.progress import Progress

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ["ollama", "llama.cpp"]
SETTINGS = Settings(candidates="unused", datasets="unused")
SILENT_PROGRESS = Progress(io.StringIO())
# Read now: pytester gives each test another home directory.
USER_CACHE_DIRECTORY = Path(
    os.environ.get("MODELEVAL_CACHE_DIR") or platformdirs.user_cache_dir("pytest-modeleval")
).absolute()
HF_HOME = huggingface_hub.constants.HF_HOME
configure_hub()  # for the tests that call the hub's library themselves


LONG_PROMPT_TEST = """
def test_a_long_prompt_is_rejected_not_truncated(model):
    assert model.chat("one two three " * 2000).outcome == "too_long"
"""


def write_smoke_candidates(project, *backends, source=f"hf://{REPO}", max_tokens=24):
    common = f"source: '{source}', quantization: q8_0, tier: smoke, samples: 2, options: {{max_tokens: {max_tokens}}}"
    project.write_candidates(
        "".join(f"- {{tag: on-{backend}, backend: {backend}, {common}}}\n" for backend in backends)
    )


def list_started_processes(project):
    """Return the live descendant processes of this test, which are identified by an inherited variable."""
    return [
        process
        for process in psutil.process_iter(["environ", "name", "status"])
        if (process.info["environ"] or {}).get("STARTED_BY_TEST") == str(project.path)
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
