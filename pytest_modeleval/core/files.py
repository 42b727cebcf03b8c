"""Read text files within size limits, write files atomically, and locate the cache directory."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs

from pytest_modeleval.core.errors import InputError, RunError
from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.core.limits import SizeLimit, parse_with_depth_limit

# Bytes that did not decode, and the null bytes of UTF-16 without a byte order mark.
_NON_TEXT_PATTERN = re.compile("[\0\udc80-\udcff]")
_NOT_UTF8_MESSAGE = "this is not UTF-8 text; save the file as UTF-8"
_CHUNK_CHARACTERS = 1 << 20


@contextlib.contextmanager
def _open_regular_file(path: Path, limit: SizeLimit | None, mode: str, **options: Any) -> Iterator[IO[Any]]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe can block forever, and a device may have no end
            raise InputError(path, None, "cannot be read: it is a directory, a pipe or a device, not a file")
        if limit and status.st_size > limit.bytes:
            raise InputError(path, None, f"is larger than the limit of {limit.mebibytes:,} MiB")
        with path.open(mode, **options) as file:
            yield file
    except OSError as error:
        raise InputError(path, None, f"cannot be read: {error.strerror}") from None


def read_text(path: Path, limit: SizeLimit | None = None) -> str:
    """Return the UTF-8 text at `path`. Raise InputError at the first line that is not text or exceeds `limit`."""
    chunks: list[str] = []

    def make_error(cause: str) -> InputError:
        return InputError(path, 1 + sum(chunk.endswith("\n") for chunk in chunks), cause)

    with _open_regular_file(path, limit, "r", encoding="utf-8-sig", errors="surrogateescape") as file:
        while chunk := file.readline(limit.line_characters + 1 if limit else _CHUNK_CHARACTERS):
            is_binary = "\0" in chunk if chunk.isascii() else _NON_TEXT_PATTERN.search(chunk)  # `in` is faster
            if is_binary:
                raise make_error(_NOT_UTF8_MESSAGE)
            if limit and len(chunk) > limit.line_characters and not chunk.endswith("\n"):
                raise make_error(f"this line is longer than the limit of {limit.line_characters:,} characters")
            chunks.append(chunk)
    return "".join(chunks)


def read_lines(path: Path, *, complete_only: bool) -> Iterator[str]:
    """Yield the lines at `path`.

    `complete_only` drops a last line without a line break, which a running or killed writer can leave.
    """
    line_number = 0
    try:
        with _open_regular_file(path, None, "rb") as file:
            for line_number, line in enumerate(file, start=1):
                if line.endswith(b"\n") or not complete_only:
                    yield line.decode("utf-8-sig" if line_number == 1 else "utf-8")
    except UnicodeDecodeError:
        raise InputError(path, line_number, _NOT_UTF8_MESSAGE) from None


def write_file_atomically(path: Path, text: str) -> None:
    """Write `text` to `path`, so that a reader sees the complete old or new file even if this process is killed."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_json_lines(values: Iterable[object]) -> str:
    """Return `values` as JSON Lines, with control characters escaped."""
    return "".join(escape_control_characters(json.dumps(value, ensure_ascii=False)) + "\n" for value in values)


def parse_json_lines(path: Path, text: str | Iterable[str], **options: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and object of each line in `text`. `options` go to `json.JSONDecoder`; errors name `path`."""
    decode = json.JSONDecoder(**options).decode
    # Not splitlines(): a JSON string may contain U+2028 and other line separators.
    for line_number, line in enumerate(text.split("\n") if isinstance(text, str) else text, start=1):
        if not line.strip():
            continue
        try:
            fields = parse_with_depth_limit(decode, line)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON at column {error.colno}: {error.msg}; expected one complete object per line"
            raise InputError(path, line_number, cause) from None
        except ValueError as error:
            raise InputError(path, line_number, str(error)) from None
        if not isinstance(fields, dict):
            raise InputError(path, line_number, "expected one JSON object per line")
        yield line_number, fields


def get_cache_directory(*parts: str) -> Path:
    """Return the subdirectory `parts` of the cache for servers, weights and locks, creating it if necessary."""
    root = os.environ.get("MODELEVAL_CACHE_DIR") or platformdirs.user_cache_path("pytest-modeleval")
    directory = Path(root, *parts).absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"cannot create {directory}: {error.strerror}; set MODELEVAL_CACHE_DIR") from None
    return directory
