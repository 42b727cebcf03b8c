"""Reads a response body incrementally, within size limits."""

from collections.abc import Iterable, Iterator

import requests

from pytest_modeleval.backends.http.retry import raise_if_cancelled

__tracebackhide__ = True  # pytest would show the locals of these frames, and a server can echo the API key

MIB = 1 << 20
MAX_LINE_BYTES = 16 * MIB
MAX_BODY_BYTES = 256 * MIB  # all embeddings of a cell are in one response
_READ_BYTES = 1 << 16


class ResponseTooLargeError(Exception):
    """A line or a body is longer than `limit_bytes`."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes)
        self.limit_bytes = limit_bytes


def read_chunks(response: requests.Response) -> Iterator[bytes]:
    """Yield the decompressed body of `response` as it arrives."""
    # read1() returns the available bytes; iter_content() waits to fill its buffer, which would inflate TTFT.
    while chunk := response.raw.read1(_READ_BYTES, decode_content=True):
        raise_if_cancelled()
        yield chunk


def join_chunks(chunks: Iterable[bytes], limit_bytes: int) -> bytearray:
    """Concatenate `chunks`. Raise ResponseTooLargeError as soon as they exceed `limit_bytes`."""
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > limit_bytes:
            raise ResponseTooLargeError(limit_bytes)
    return content


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines in `chunks`, split at LF before decoding: in text, U+0085 and U+2028 would end a line too."""
    pending = bytearray()
    for chunk in chunks:
        *line_ends, remainder = chunk.split(b"\n")
        for line_end in line_ends:
            yield bytes(pending + line_end)
            pending.clear()
        pending += remainder
        if len(pending) > MAX_LINE_BYTES:
            raise ResponseTooLargeError(MAX_LINE_BYTES)
    yield bytes(pending)
