"""Hash large files, and cache each digest until its file changes."""

import contextlib
import hashlib
from pathlib import Path

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory, write_file_atomically
from pytest_modeleval.core.hashing import compute_hash, get_file_stamp


def compute_file_digest(path: Path, algorithm: str = "sha256", prefix: str = "") -> str:
    """Return the hex digest of `prefix` followed by the content of `path`. A cache error is ignored."""
    try:
        entry_name = compute_hash([get_file_stamp(path), algorithm, prefix])
        hasher = hashlib.new(algorithm, prefix.encode())
        with contextlib.suppress(OSError, RunError):
            return (get_cache_directory("digests") / entry_name).read_text()
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hasher).hexdigest()
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror}") from None
    with contextlib.suppress(OSError, RunError):
        write_file_atomically(get_cache_directory("digests") / entry_name, digest)
    return digest


def compute_weights_digest(path: Path) -> str:
    """Return the value of a result's `digest` column for the weights at `path`."""
    return compute_file_digest(path, "sha256")
