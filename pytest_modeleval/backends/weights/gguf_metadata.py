"""Read a GGUF file's metadata. The `gguf` package takes seconds, because it builds an array for each token."""

import mmap
import os
import struct
from pathlib import Path
from typing import Any

from pytest_modeleval.core.errors import RunError

_STRING_TYPE, _ARRAY_TYPE = 8, 9
_STRUCT_FORMAT_BY_TYPE = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_ARRAY_LENGTH = 1024  # a longer array does not hold per-layer values


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of the GGUF at `path`, with None for each long array. Raise RunError if it is invalid."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            *_, count = _read_struct(content, "4sIQQ")  # after the magic, the version and the number of tensors
            return dict(_read_entry(content) for _ in range(count))
    except OSError, ValueError, KeyError, OverflowError, RecursionError, struct.error:
        raise RunError(f"{path} is not a complete GGUF file") from None


def get_architecture_value(metadata: dict[str, Any], key: str) -> Any:
    """Return the value of `key` under the model's architecture prefix in `metadata`, or None."""
    return metadata.get(f"{metadata.get('general.architecture')}.{key}")


def _read_entry(content: mmap.mmap) -> tuple[str, Any]:
    key = _read_value(content, _STRING_TYPE)
    (value_type,) = _read_struct(content, "I")
    return key, _read_value(content, value_type)


def _read_struct(content: mmap.mmap, struct_format: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{struct_format}", content.read(struct.calcsize(f"<{struct_format}")))


def _read_value(content: mmap.mmap, value_type: int) -> Any:
    if value_type == _STRING_TYPE:
        return content.read(*_read_struct(content, "Q")).decode(errors="replace")
    if value_type != _ARRAY_TYPE:
        return _read_struct(content, _STRUCT_FORMAT_BY_TYPE[value_type])[0]
    value_type, count = _read_struct(content, "IQ")
    if count <= _MAX_ARRAY_LENGTH:
        return [_read_value(content, value_type) for _ in range(count)]
    _skip_array(content, value_type, count)
    return None


def _skip_array(content: mmap.mmap, value_type: int, count: int) -> None:
    if value_type != _STRING_TYPE:
        content.seek(count * struct.calcsize(_STRUCT_FORMAT_BY_TYPE[value_type]), os.SEEK_CUR)
        return
    position = content.tell()
    for _ in range(count):
        position += 8 + struct.unpack_from("<Q", content, position)[0]
    content.seek(position)
