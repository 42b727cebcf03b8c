"""Download and check a safetensors source, and cache the GGUF that is converted from it."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_modeleval.backends.servers.install import list_missing_build, list_missing_programs
from pytest_modeleval.backends.weights.importable import (
    CONFIG_FILES,
    CONVERTER_TYPES,
    is_model_file,
    require_convertible,
    require_known_quantization,
    require_model_files,
)
from pytest_modeleval.backends.weights.source import (
    list_gguf_names,
    parse_hub_source,
    read_magic_bytes,
    require_hub_download,
)
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.core.hashing import compute_hash, get_file_stamp
from pytest_modeleval.system.huggingface import download_from_hub
from pytest_modeleval.system.locks import lock_cache_entry
from pytest_modeleval.system.progress import Progress
lazy from pytest_modeleval.backends.weights import convert


def get_import_path(candidate: Candidate) -> Path | None:
    """Return the cache path for the source and the quantization of `candidate`, or None if the source is a GGUF."""
    source_path = Path(str(candidate.source))
    repo, gguf_names = parse_hub_source(str(candidate.source))
    if gguf_names or not (repo or source_path.is_dir()):
        return None
    try:
        origin = repo or [get_file_stamp(path) for path in sorted(source_path.iterdir())]
    except OSError as error:
        raise RunError(f"the source {error.filename} cannot be read: {error.strerror}") from None
    suffix = re.sub(r"[^a-z0-9_]", "-", _get_quantization(candidate))
    return get_cache_directory("weights") / f"{compute_hash(origin)}-{suffix}.gguf"


def import_safetensors(
    candidate: Candidate, target: Path, allows_download: bool, settings: Settings, progress: Progress
) -> None:
    """Convert the source of `candidate` to the GGUF `target`, unless that exists."""
    source, quantization = str(candidate.source), _get_quantization(candidate)
    with lock_cache_entry(target):
        if target.exists():
            return
        require_importable(candidate, allows_download, settings)
        repo, _ = parse_hub_source(source)
        select_files = functools.partial(_select_model_files, source)
        directory = download_from_hub(repo, select_files, progress) if repo else Path(source)
        files = _list_model_files(directory)
        with progress.show_step(f"importing {source} at {quantization}"), _prefix_import_errors(source):
            convert.convert_safetensors(files, quantization, target, settings, progress)


def require_importable(candidate: Candidate, allows_download: bool, settings: Settings) -> None:
    """Raise unless the safetensors of `candidate` can be imported. Only the CONFIG_FILES are downloaded."""
    source = str(candidate.source)
    repo, _ = parse_hub_source(source)
    file_names: list[str] = []

    def select_config_files(repo_file_names: list[str]) -> list[str]:
        file_names.extend(_select_model_files(source, repo_file_names))
        with _prefix_import_errors(source):
            require_model_files(file_names)
        return [name for name in CONFIG_FILES if name in file_names]

    if repo:
        require_hub_download(candidate, allows_download, settings)
    with _prefix_import_errors(source):
        require_known_quantization(_get_quantization(candidate))
    if repo:
        directory = download_from_hub(repo, select_config_files, Progress(io.StringIO()))
    else:
        directory = Path(source)
        file_names.extend(_list_model_files(directory))
    with _prefix_import_errors(source):
        require_model_files(file_names)
        require_convertible(file_names, directory)


def list_missing_import_tools(candidate: Candidate, settings: Settings) -> Iterator[str]:
    """Yield the server builds that importing `candidate` would download."""
    yield from list_missing_build("ollama", settings, allows_cuda=False)
    if _get_quantization(candidate) in CONVERTER_TYPES:
        yield from list_missing_programs(["llama-server"], settings, allows_cuda=False)
    else:
        yield from list_missing_build("llama-server", settings, allows_cuda=False)


def _get_quantization(candidate: Candidate) -> str:
    return (candidate.quantization or "f16").lower().replace("fp16", "f16")


def _select_model_files(source: str, repo_file_names: list[str]) -> list[str]:
    model_file_names = list(filter(is_model_file, repo_file_names))
    if not any(name.endswith(".safetensors") for name in model_file_names):
        gguf_names = list_gguf_names(repo_file_names)
        hint = f"; name a file, as in {source}/{gguf_names[0]}" if gguf_names else ""
        raise RunError(f"{source} has no safetensors{hint}")
    return model_file_names


def _list_model_files(directory: Path) -> dict[str, Path]:
    files = {path.name: path for path in sorted(directory.iterdir()) if is_model_file(path.name)}
    for path in files.values():
        read_magic_bytes(path)  # a later read error would be reported as a failure to write the cache
    return files


@contextlib.contextmanager
def _prefix_import_errors(source: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise RunError(f"{source} cannot be imported: {error}") from None
