"""Lock and write files where the disk may be full or read-only, and where another run may write too."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory

_CACHE_DIRECTORY_HINT = "; fix that, or set MODELEVAL_CACHE_DIR"


@contextlib.contextmanager
def translate_write_errors(path: Path, hint: str = "") -> Iterator[None]:
    """Convert an OSError to a RunError that names `path` and ends with `hint`.

    The OSError itself names no file, or a temporary file.
    """
    try:
        yield
    except OSError as error:
        message = f"{error.strerror or error}, so {path} cannot be written{hint}"
        raise RunError(message).with_redacted_message() from None


def try_acquire_lock(path: Path, exit_stack: contextlib.ExitStack) -> bool:
    """Lock the cache entry `path` until `exit_stack` closes or this process dies. Return False if it is locked."""
    with translate_write_errors(path.parent, _CACHE_DIRECTORY_HINT):
        try:
            exit_stack.enter_context(FileLock(f"{path}.lock", timeout=0))
        except Timeout:
            return False
    return True


@contextlib.contextmanager
def lock_cache_entry(path: Path) -> Iterator[None]:
    """Wait for the lock of the cache entry `path` and hold it. An OSError in the block becomes a RunError."""
    with translate_write_errors(path.parent, _CACHE_DIRECTORY_HINT), FileLock(f"{path}.lock"):
        yield


@contextlib.contextmanager
def lock_output_path(path: Path, hint: str = "") -> Iterator[None]:
    """Hold the lock for changing the user's file or directory `path`. `hint` ends the message of a write error.

    All paths share one lock file in the cache, so that none appears among the user's files.
    """
    with lock_cache_entry(get_cache_directory("runs") / "files"), translate_write_errors(path, hint):
        yield


def append_atomically(path: Path, chunks: Iterable[str]) -> None:
    """Append all `chunks` to `path` or none of them, so that a full disk leaves no partial line."""
    path.touch()
    original_size = path.stat().st_size
    is_written = False
    try:
        with path.open("ab") as file:
            file.writelines(map(str.encode, chunks))
            file.flush()
            is_written = True
            os.fsync(file.fileno())
    except BaseException as error:
        if not (is_written and isinstance(error, KeyboardInterrupt)):  # Ctrl-C during fsync keeps the complete lines
            os.truncate(path, original_size)
        raise


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files that a killed `write_file_atomically` left next to `path`."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        temporary_path.unlink()
