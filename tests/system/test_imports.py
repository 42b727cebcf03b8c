"""Imports of safetensors and split GGUF files, with the real converter."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import gguf
import huggingface_hub.constants
import pytest
from project import ROOT
from real_servers import (
    REPO,
    SETTINGS,
    SILENT_PROGRESS,
    write_smoke_candidates,
)
from tokenizers import Tokenizer

from pytest_modeleval.backends.ollama.server import start_managed_ollama
from pytest_modeleval.backends.servers.install import find_program, run_llama_tool
from pytest_modeleval.backends.servers.llama_server import start_llama_server
from pytest_modeleval.backends.weights.gguf_metadata import read_metadata
from pytest_modeleval.core.files import get_cache_directory


def test_an_imported_model_tokenizes_as_its_tokenizer_json_does(project, weights):
    tokenizer = Tokenizer.from_file(huggingface_hub.hf_hub_download(REPO, "tokenizer.json"))
    texts = [path.read_text()[:3000] for path in sorted(ROOT.glob("datasets/*/dataset.jsonl"))]
    expected = [tokenizer.encode(text).ids for text in texts]

    server = start_llama_server(find_program("llama-server", SETTINGS, SILENT_PROGRESS), weights, ("-c", "256"), 120)
    try:
        assert [server.http.request_json("/tokenize", {"content": text})["tokens"] for text in texts] == expected
    finally:
        server.stop()

    # Ollama reports only a count, and only after evaluating the prompt.
    with contextlib.closing(start_managed_ollama(SETTINGS, SILENT_PROGRESS)) as ollama:
        ollama.api.create_model("imported", {"model.gguf": weights})
        body = {"model": "imported", "raw": True, "stream": False, "options": {"num_predict": 1}}
        texts = [text[:600] for text in texts]
        counts = [
            ollama.api.http.request_json("/api/generate", body | {"prompt": text})["prompt_eval_count"]
            for text in texts
        ]
    assert counts == [len(tokenizer.encode(text).ids) for text in texts]


@pytest.fixture
def source_directory(project, embedder_libraries):
    """The safetensors model with only its first layer, which converts several times faster."""
    from safetensors.torch import load_file, save_file

    snapshot = Path(huggingface_hub.snapshot_download(REPO, allow_patterns=["*.json", "*.safetensors"]))
    directory = shutil.copytree(snapshot, project.path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(snapshot / "model.safetensors")
    first_layer = {name: tensor for name, tensor in tensors.items() if not re.search(r"layers\.[1-9]", name)}
    save_file(first_layer, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return directory


def test_an_import_that_tokenizes_differently_is_rejected(project, source_directory):
    tokenizer = json.loads((source_directory / "tokenizer.json").read_text())
    (source_directory / "tokenizer.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "Lowercase"}}))
    write_smoke_candidates(project, "llama.cpp", source="model")
    assert "tokenizes differently" in project.run("-k", "[calibration][default][en]").row["error"]


def test_a_split_gguf_and_a_llama_quantize_type_run_whatever_ollama_is_on_path(
    project, weights, source_directory, monkeypatch
):
    project.write("bin/ollama", "#!/bin/sh\necho this version converts nothing\nexit 1").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path / 'bin'}:{os.environ['PATH']}")
    run_llama_tool(
        "llama-gguf-split", ["--split-max-tensors", "200", weights, project.path / "part"], SETTINGS, SILENT_PROGRESS
    )
    expected_size = weights.stat().st_size
    (get_cache_directory() / "weights").unlink()  # so that nothing is found in the user's cache, or left there
    project.write_candidates(
        f"""
        - {{tag: split, backend: llama.cpp, source: part-00001-of-00002.gguf}}
        - {{tag: q4, backend: llama.cpp, source: {source_directory.name}, quantization: Q4_0}}
        """
    )
    run = project.run("--modeleval-model=split,q4", "-k", "[calibration][default][en]", "--modeleval-samples=1")
    assert [row["status"] for row in run.rows] == ["ok", "ok"]
    (merged,), (quantized,) = (get_cache_directory("weights").glob(f"*-{suffix}.gguf") for suffix in ("merged", "q4_0"))
    assert merged.stat().st_size == pytest.approx(expected_size, abs=1024)
    assert read_metadata(quantized)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
