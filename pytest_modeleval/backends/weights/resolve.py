"""Resolve a candidate's `source` to one GGUF file on this machine."""

import functools
from collections.abc import Iterator
from pathlib import Path

from pytest_modeleval.backends.servers.install import list_missing_build
from pytest_modeleval.backends.weights.safetensors_import import (
    get_import_path,
    import_safetensors,
    list_missing_import_tools,
    require_importable,
)
from pytest_modeleval.backends.weights.source import (
    list_gguf_names,
    parse_hub_source,
    read_magic_bytes,
    require_hub_download,
)
from pytest_modeleval.backends.weights.split import get_merged_path, is_split, list_part_names, merge_parts
from pytest_modeleval.config.candidates import HUB_SCHEME, Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError, format_unknown_name
from pytest_modeleval.system.huggingface import download_from_hub, find_cached_hub_file, is_corrupt
from pytest_modeleval.system.progress import Progress


def resolve_weights(candidate: Candidate, allows_download: bool, settings: Settings, progress: Progress) -> Path:
    """Return the GGUF file of `candidate`: downloaded if `allows_download`, and converted or merged if necessary."""
    source = str(candidate.source)
    if import_path := get_import_path(candidate):
        import_safetensors(candidate, import_path, allows_download, settings, progress)
        return import_path
    parts = _find_local_parts(source)
    if not parts:
        require_hub_download(candidate, allows_download, settings)
        repo, part_names = parse_hub_source(source)
        directory = download_from_hub(str(repo), functools.partial(_select_parts, source, part_names), progress)
        parts = [_validate_gguf(directory / name) for name in part_names]
    return merge_parts(parts, settings, progress) if len(parts) > 1 else parts[0]


def list_weights_downloads(candidate: Candidate, allows_download: bool, settings: Settings) -> Iterator[str]:
    """Yield what `resolve_weights` would download, and raise those of its errors that need no weights to detect."""
    source = str(candidate.source)
    hub_download = f"{source}, from Hugging Face"
    if import_path := get_import_path(candidate):
        if not import_path.exists():
            require_importable(candidate, allows_download, settings)
            if source.startswith(HUB_SCHEME):
                yield hub_download
            yield from list_missing_import_tools(candidate, settings)
        return
    parts = _find_local_parts(source)
    if not parts:
        require_hub_download(candidate, allows_download, settings)
        yield hub_download
    if is_split(source) and not (parts and get_merged_path(parts).exists()):
        yield from list_missing_build("llama-server", settings, allows_cuda=False)


def _find_local_parts(source: str) -> list[Path]:
    """Return the GGUF files of `source`, or an empty list if any of them must be downloaded."""
    repo, part_names = parse_hub_source(source)
    if not repo:
        return [_validate_gguf(Path(name)) for name in list_part_names(source)]
    cached_parts = [path for name in part_names if (path := find_cached_hub_file(repo, name)) and not is_corrupt(path)]
    return list(map(_validate_gguf, cached_parts)) if len(cached_parts) == len(part_names) else []


def _select_parts(source: str, part_names: list[str], repo_file_names: list[str]) -> list[str]:
    """Return `part_names`, after checking that all of them are among `repo_file_names`."""
    gguf_names = list_gguf_names(repo_file_names)
    for name in part_names:
        if name not in repo_file_names:
            cause = format_unknown_name("file", name, gguf_names) if gguf_names else "there is no GGUF file"
            raise RunError(f"{source}: {cause}")
    return part_names


def _validate_gguf(path: Path) -> Path:
    if read_magic_bytes(path) != b"GGUF":
        raise RunError(f"the source {path} is not a GGUF file")
    return path
