"""Stable hashes of values and files."""

import hashlib
import json
from pathlib import Path


def get_file_stamp(path: Path) -> list[object]:
    """Return the resolved `path`, size and timestamps of a file, which change whenever its content does."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def compute_hash(value: object) -> str:
    """Return a short, stable hash of the JSON-serializable `value`. The order of keys does not affect it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_cache_key(*parts: object) -> bytes:
    """Return the SHA-256 of `parts`. The order of keys affects it, as it affects a prompt."""
    return hashlib.sha256(json.dumps(parts, default=vars).encode()).digest()
