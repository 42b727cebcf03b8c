"""Convert a safetensors model to a GGUF that tokenizes as the original does.

Ollama converts and quantizes, but records an unknown pre-tokenizer as `default`, which splits text differently and
silently lowers the model's accuracy. Each known pre-tokenizer is therefore tested on llama-server.
The converter is always the pinned Ollama, because Ollama 0.34.1 and newer write no GGUF.
"""

import contextlib
import io
import shutil
from collections.abc import Mapping
from pathlib import Path

import gguf
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata
from tokenizers import Tokenizer

from pytest_modeleval.backends.servers.install import find_program, install_program, run_llama_tool
from pytest_modeleval.backends.servers.llama_server import start_llama_server
from pytest_modeleval.backends.servers.ollama_client import OllamaClient, get_weights_path
from pytest_modeleval.backends.servers.ollama_process import build_ollama_variables, start_ollama_process
from pytest_modeleval.backends.weights.importable import CONVERTER_TYPES, GGUF_HINT
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import read_text
from pytest_modeleval.system.downloads import require_disk_space
from pytest_modeleval.system.progress import Progress

# The upload, two copies of the converted file, and the quantized file.
_DISK_SPACE_FACTOR = 4
_PRE_TOKENIZER_KEY = gguf.Keys.Tokenizer.PRE
_CHAT_TEMPLATE_KEY = gguf.Keys.Tokenizer.CHAT_TEMPLATE
# One name for each common way of splitting text that llama.cpp has.
_PRE_TOKENIZERS = ("smollm", "gpt-2", "llama-bpe", "qwen2", "gpt-4o", "tekken", "deepseek-v3", "falcon")
# Where pre-tokenizers differ: digits, contractions, case, punctuation, runs of white space and other scripts.
_PROBE_TEXTS = (
    "She's sure they'll say I'VE WON, but we'd rather not; it isn't O'Neill's camelCaseName.",
    "In 2031 it cost $1,234,567.89, or 7 of 42 (333%): call 5550123456 by 09:45, v1.20.3.",
    'Reply as {"entities": [{"name": "Ada", "type": "person"}]}... ok?! a/b-c_d <x> -- #1 ==> //\n',
    "def f(x):\n    return x  +  1\n\n\n\tif y:\r\n  - item  \n   3 spaces.\n\n/end ",
    "Größe, déjà vu, ação, niño; Привет, мир! 你好，世界。안녕하세요 नमस्ते दुनिया ✅",  # noqa: RUF001
)


def convert_safetensors(
    files: Mapping[str, Path], quantization: str, target: Path, settings: Settings, progress: Progress
) -> None:
    """Convert `files`, which have passed the checks in `importable`, and write `target` atomically."""
    metadata = {}
    if template_path := files.get("chat_template.jinja"):  # the converter reads only tokenizer_config.json
        metadata[_CHAT_TEMPLATE_KEY] = read_text(template_path)
    expected_tokens = _tokenize_probe_texts(files["tokenizer.json"])
    program = find_program("llama-server", settings, progress, allows_cuda=False)

    def matches_tokenizer(weights_path: Path, pre_tokenizer: str | None = None) -> bool:
        flags = ["-c", "256", "-ngl", "0", "--no-warmup"]
        if pre_tokenizer:
            flags += ["--override-kv", f"{_PRE_TOKENIZER_KEY}=str:{pre_tokenizer}"]
        server = start_llama_server(program, weights_path, flags, settings.timeout)
        try:
            tokens = [server.http.request_json("/tokenize", {"content": text})["tokens"] for text in _PROBE_TEXTS]
        finally:
            server.stop()
        return tokens == expected_tokens

    temporary_directory = target.with_suffix(".scratch")
    shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a run that was killed
    source_bytes = sum(path.stat().st_size for path in files.values())
    require_disk_space(target.parent, _DISK_SPACE_FACTOR * source_bytes, "the import")
    try:
        weights_path = _create_gguf(files, quantization, temporary_directory, settings, progress)
        if not matches_tokenizer(weights_path):
            matching_names = (name for name in _PRE_TOKENIZERS if matches_tokenizer(weights_path, name))
            metadata[_PRE_TOKENIZER_KEY] = next(matching_names, "default")
        if metadata:
            weights_path = _copy_with_metadata(weights_path, temporary_directory / "patched.gguf", metadata)
            if not matches_tokenizer(weights_path):
                raise RunError(f"the result tokenizes differently from its tokenizer.json; {GGUF_HINT}")
        weights_path.replace(target)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _tokenize_probe_texts(tokenizer_path: Path) -> list[list[int]]:
    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_path))
    except Exception as error:  # tokenizers raises no more specific type
        raise RunError(f"its tokenizer.json cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in _PROBE_TEXTS]


def _create_gguf(
    files: Mapping[str, Path], quantization: str, store: Path, settings: Settings, progress: Progress
) -> Path:
    """Return a GGUF of type `quantization` in `store`, so that the user's store gets no intermediate file."""
    program = install_program("ollama", settings, progress, allows_cuda=False)
    converter_type = quantization if quantization in CONVERTER_TYPES else "f16"
    server = start_ollama_process(program, build_ollama_variables(settings, store), settings)
    try:
        client = OllamaClient(server.http)
        client.create_model("converted", files, None if converter_type == "f16" else converter_type)
        converted_path = Path(str(get_weights_path(client.show_model("converted"))))
    finally:
        server.stop()
    if converter_type == quantization:
        return converted_path
    quantized_path = store / "quantized.gguf"
    run_llama_tool("llama-quantize", [converted_path, quantized_path, quantization], settings, progress)
    return quantized_path


def _copy_with_metadata(source: Path, target: Path, metadata: Mapping[str, str]) -> Path:
    reader = gguf.GGUFReader(source)
    architecture = reader.fields[gguf.Keys.General.ARCHITECTURE].contents()
    writer = gguf.GGUFWriter(target, arch=architecture, endianess=reader.endianess)
    values = {key: MetadataDetails(gguf.GGUFValueType.STRING, value) for key, value in metadata.items()}
    with contextlib.redirect_stderr(io.StringIO()):  # it prints its own progress bar
        copy_with_new_metadata(reader, writer, values, [])
    return target
