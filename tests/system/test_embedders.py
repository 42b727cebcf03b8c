"""The real embedders."""

import contextlib
import json
from pathlib import Path

import huggingface_hub.constants
import pytest
from real_servers import (
    SETTINGS,
    SILENT_PROGRESS,
    write_smoke_candidates,
)

from pytest_modeleval.backends.ollama.server import start_managed_ollama
from pytest_modeleval.backends.weights.importable import is_model_file

pytestmark = pytest.mark.usefixtures("embedder_libraries")
EMBEDDER_REPO = "sentence-transformers/all-MiniLM-L6-v2"


def test_offline_the_embedder_looks_up_no_host(project, server):
    project.write_candidates("- {tag: 'tiny:1b', samples: 2}")
    args = "-k", "[open][en]", f"--modeleval-embed-model={EMBEDDER_REPO}"
    project.run(*args).outcome.assert_outcomes(passed=1)  # downloads the embedder
    project.write(
        "conftest.py",
        """
        import sys

        def reject_lookup(event, args):
            if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
                open("looked-up", "w").close()
                raise OSError

        sys.addaudithook(reject_lookup)
        """,
    )
    project.run_in_subprocess(*args, "--modeleval-offline", "--modeleval-fresh").outcome.assert_outcomes(passed=1)
    assert not (project.path / "looked-up").exists()


def test_an_ollama_embedder_agrees_with_sentence_transformers_on_the_same_weights(project):
    snapshot = Path(huggingface_hub.snapshot_download(EMBEDDER_REPO, allow_patterns=["*.json", "model.safetensors"]))
    files = {path.name: path for path in snapshot.iterdir() if is_model_file(path.name)}
    # Ollama reads no subdirectory, so the pooling settings move into the main ones.
    config, pooling, modules = (
        json.loads((snapshot / name).read_text()) for name in ("config.json", "1_Pooling/config.json", "modules.json")
    )
    modules[1]["path"] = "."
    files["config.json"] = project.write("config.json", json.dumps(config | pooling))
    files["modules.json"] = project.write("modules.json", json.dumps(modules))
    with contextlib.closing(start_managed_ollama(SETTINGS, SILENT_PROGRESS)) as ollama:
        ollama.api.create_model("minilm", files)

    write_smoke_candidates(project, "ollama")
    project.write("pytest.ini", "[pytest]\nmodeleval_samples = 6")
    local, served = (
        project.run("-m", "smoke", "-k", "[open][en]", f"--modeleval-embed-model={name}").get_sample_values("score")
        for name in (EMBEDDER_REPO, "ollama:minilm")
    )
    assert served == pytest.approx(local, abs=0.01)
    assert 0 < max(local) < 1
