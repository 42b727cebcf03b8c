"""List the parts of a split GGUF, and merge them into one cached file."""

import re
from collections.abc import Sequence
from pathlib import Path

from pytest_modeleval.backends.servers.install import run_llama_tool
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.core.hashing import compute_hash, get_file_stamp
from pytest_modeleval.system.downloads import require_disk_space
from pytest_modeleval.system.locks import lock_cache_entry
from pytest_modeleval.system.progress import Progress

_SPLIT_SUFFIX_PATTERN = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_MAX_PART_COUNT = 1000


def is_split(name: str) -> bool:
    """Return whether the file `name` is one part of a split GGUF."""
    return len(list_part_names(name)) > 1


def list_part_names(name: str) -> list[str]:
    """Return the names of all parts of the split GGUF that `name` belongs to, or else only `name`."""
    suffix = _SPLIT_SUFFIX_PATTERN.search(name)
    if not (suffix and 1 < int(suffix[1]) <= _MAX_PART_COUNT):
        return [name]
    stem, part_count = name[: suffix.start()], int(suffix[1])
    return [f"{stem}-{index:05}-of-{suffix[1]}.gguf" for index in range(1, part_count + 1)]


def get_merged_path(parts: Sequence[Path]) -> Path:
    """Return the cache path of the file that `merge_parts` makes from `parts`."""
    return get_cache_directory("weights") / f"{compute_hash(list(map(get_file_stamp, parts)))}-merged.gguf"


def merge_parts(parts: Sequence[Path], settings: Settings, progress: Progress) -> Path:
    """Return one file made from `parts`, so that one digest covers all weights and every Ollama version loads it."""
    target = get_merged_path(parts)
    with lock_cache_entry(target):
        if not target.exists():
            temporary_path = target.with_suffix(".scratch")
            temporary_path.unlink(missing_ok=True)  # left by a run that was killed
            require_disk_space(target.parent, sum(path.stat().st_size for path in parts), "the merged model")
            try:
                with progress.show_step(f"merging the {len(parts)} parts of {parts[0].name}"):
                    arguments: list[str | Path] = ["--merge", parts[0].absolute(), temporary_path]
                    run_llama_tool("llama-gguf-split", arguments, settings, progress)
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)
    return target
