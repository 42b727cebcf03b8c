"""A candidate's `source`: local files, and GGUF and safetensors downloads from a fake Hugging Face on loopback."""

import json

import pytest
from fake_files import MODEL_CONFIG_FILES, REPO, build_hub_files, redirect_hub, serve_files

WEIGHTS = {"model.safetensors": b"weights"}


def build_model(config=None, **replaced_files):
    """Return the files of a model whose config.json is `config`. A value of None removes a file."""
    files = MODEL_CONFIG_FILES | WEIGHTS | {f"{name}.json": content for name, content in replaced_files.items()}
    if config is not None:
        files["config.json"] = json.dumps(config).encode()
    return {name: content for name, content in files.items() if content is not None}


def build_architecture(name, **config):
    return build_model({"architectures": [name], **config})


#: The expected message, then the model's files and the candidate's quantization.
REJECTED_IMPORTS = {
    "architecture SmolLM3ForCausalLM cannot be converted; use a published GGUF": (
        build_architecture("SmolLM3ForCausalLM"),
        "q8_0",
    ),
    "architecture Gemma3ForConditionalGeneration cannot": (build_architecture("Gemma3ForConditionalGeneration"), "f16"),
    "without rope_scaling": (build_architecture("Phi3ForCausalLM", rope_scaling=None), "f16"),
    "already quantized with awq": (
        build_architecture("Qwen2ForCausalLM", quantization_config={"quant_method": "awq"}),
        "f16",
    ),
    "config.json is not a JSON object": (build_model([]), "f16"),
    "has no tokenizer.json": (build_model(tokenizer=None), "f16"),
    "has no chat template": (build_model(tokenizer_config=b"{}"), "f16"),
    "unknown quantization 'q5_km'; did you mean 'q5_k_m'?": (build_model(), "q5_KM"),
    "iq2_xs needs an importance matrix": (build_model(), "IQ2_XS"),
}
SAFETENSORS_FILES = {
    "source/model.safetensors": "",
    "source/tokenizer.json": "{}",
    "source/config.json": json.dumps({"architectures": ["LlamaForCausalLM"]}),
}
#: The files of a local source, and the expected message.
INVALID_SOURCES = [
    ({}, "cannot be read"),
    ({"source": "<html>"}, "is not a GGUF file"),
    ({"source": "GGUF and no more"}, "is not a complete GGUF file"),
    ({"source": "GGUF\3" + "\0" * 19}, "has no chat template"),
    (SAFETENSORS_FILES | {"source/tokenizer_config.json": "{"}, "tokenizer_config.json is not valid JSON"),
    ({"source/model.safetensors": ""}, "no tokenizer.json"),
    (SAFETENSORS_FILES | {"source/tokenizer_config.json": "{}"}, "no chat template"),
]


@pytest.fixture
def hub(project, monkeypatch, tmp_path):
    project.write_calibration("s1")
    with serve_files() as hub:
        redirect_hub(monkeypatch, hub.url, tmp_path / "hub")
        yield hub


def list_downloaded_weights(hub):
    return [path for method, path in hub.requests if method == "GET" and path.endswith((".safetensors", ".gguf"))]


@pytest.mark.parametrize("location", ["hub", "directory"])
def test_an_import_that_would_fail_is_rejected_before_its_weights_are_downloaded(project, hub, location):
    entries = []
    for index, (files, quantization) in enumerate(REJECTED_IMPORTS.values()):
        hub.files |= build_hub_files(files, f"someone/m{index}")
        for name, content in files.items():
            project.write(f"m{index}/{name}", content.decode())
        source = f"hf://someone/m{index}" if location == "hub" else f"m{index}"
        backend = ["ollama", "llama.cpp"][index % 2]
        entries.append(f"- {{tag: m{index}, source: '{source}', quantization: {quantization}, backend: {backend}}}\n")
    project.write_candidates("".join(entries))

    selection = "--modeleval-model=" + ",".join(f"m{index}" for index in range(len(entries)))
    plan = project.run(selection, "--modeleval-plan")
    plan_errors = [line for line in plan.output.splitlines() if "ERROR: " in line]
    run_errors = [row["error"] for row in project.run(selection).rows]
    assert plan.status == 1
    for expected, plan_error, run_error in zip(REJECTED_IMPORTS, plan_errors, run_errors, strict=True):
        assert expected in plan_error
        assert expected in run_error
    assert list_downloaded_weights(hub) == []


def test_the_plan_checks_only_a_requested_import_and_lists_the_pinned_tools(project, hub, monkeypatch):
    hub.files = build_hub_files(build_model())
    project.write_candidates(f"- {{tag: a, source: 'hf://{REPO}', quantization: q5_K_M}}")
    monkeypatch.setattr("shutil.which", lambda name, **_: f"/usr/bin/{name}")  # another version converts differently
    assert "would be skipped" in project.run("--modeleval-plan").output
    assert hub.requests == []

    plan = project.run("--modeleval-plan", "--modeleval-model=a")
    plan.outcome.stdout.fnmatch_lines([f"  hf://{REPO}, from Hugging Face", "  ollama 0.24.0, *", "  llama.cpp 9222*"])
    assert (plan.status, list_downloaded_weights(hub)) == (0, [])


def test_a_split_gguf_with_a_missing_part_is_rejected_before_any_part_is_downloaded(project, hub):
    hub.files = build_hub_files({"m-00001-of-00003.gguf": b"GGUF", "m-00003-of-00003.gguf": b"GGUF"})
    project.write_candidates(f"- {{tag: a, backend: llama.cpp, source: 'hf://{REPO}/m-00001-of-00003.gguf'}}")
    assert "unknown file 'm-00002-of-00003.gguf'" in project.run("--modeleval-model=a").row["error"]
    assert list_downloaded_weights(hub) == []


def test_a_gguf_is_downloaded_only_if_it_is_selected_and_only_once(project, hub, monkeypatch, tmp_path):
    hub.files = build_hub_files({"q4/tiny.gguf": b"GGUF" + bytes(20_000)})
    project.write_candidates(f"- {{tag: a, backend: llama.cpp, source: 'hf://{REPO}/q4/tiny.gguf'}}")
    assert (project.run().row["status"], hub.requests) == ("skipped", [])

    # A new process imports the hub library lazily, and reads these variables.
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    download_run = project.run_in_subprocess("--modeleval-model=a")
    # The file is not a real model. This error shows that it was downloaded and read.
    assert "has no chat template" in download_run.row["error"]
    download_run.outcome.stderr.fnmatch_lines([f"*downloading {REPO}*20.0k*"])

    hub.requests.clear()
    assert "has no chat template" in project.run().row["error"]
    assert hub.requests == []


def test_an_invalid_local_source_is_rejected(project):
    project.write_calibration("s1")
    entries = []
    for index, (files, _) in enumerate(INVALID_SOURCES):
        entries.append(f"- {{tag: m{index}, backend: llama.cpp, source: m{index}/source}}\n")
        for name, content in files.items():
            project.write(f"m{index}/{name}", content)
    project.write_candidates("".join(entries))
    errors = {row["model_tag"]: row["error"] for row in project.run("--modeleval-offline").rows}
    for index, (_, expected_error) in enumerate(INVALID_SOURCES):
        assert expected_error in errors[f"m{index}"]
