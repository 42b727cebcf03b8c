"""Report progress: a transient status line on a terminal, or an occasional plain line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from pytest_modeleval.core.formatting import escape_control_characters
lazy from pytest_modeleval.system.status_line import StatusLine

_TERMINAL_INTERVAL_SECONDS = 0.1
_LOG_INTERVAL_SECONDS = 60


class Progress:
    """Write progress to `stream`, only from the calling thread. `clock` returns monotonic seconds."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream
        self._clock = clock
        self._status_line = StatusLine(stream) if stream.isatty() else None
        self._interval_seconds = _TERMINAL_INTERVAL_SECONDS if self._status_line else _LOG_INTERVAL_SECONDS
        self._last_output_time = clock()

    def write_line(self, text: str) -> None:
        """Write `text` as a permanent line."""
        self._clear_status()
        self._stream.write(f"modeleval: {escape_control_characters(text)}\n")
        self._stream.flush()

    @contextmanager
    def show_step(self, label: str) -> Iterator[None]:
        """Show `label` during an operation of unknown duration."""
        self._show_status(label)
        try:
            yield
        finally:
            self._clear_status()

    @contextmanager
    def show_bar(self, label: str, total: int, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes the completed part of `total`, in requests, or in bytes if `in_bytes`.

        A log gets a line for a download immediately, and otherwise at most one line per minute.
        """
        start_time = self._clock()

        def update(completed: int) -> None:
            now = self._clock()
            if now - self._last_output_time >= self._interval_seconds:
                text = _format_progress(label, completed, total, now - start_time, in_bytes)
                self._show_status(text, completed / total if total else None)

        if in_bytes or self._status_line:
            self._show_status(_format_progress(label, 0, total, 0, in_bytes), 0)
        try:
            yield update
        finally:
            self._clear_status()

    def _show_status(self, text: str, fraction: float | None = None) -> None:
        if self._status_line:
            self._status_line.draw(text, fraction)
        else:
            self.write_line(text)
        self._last_output_time = self._clock()

    def _clear_status(self) -> None:
        if self._status_line:
            self._status_line.clear()


def _format_progress(label: str, completed: int, total: int, elapsed_seconds: float, in_bytes: bool) -> str:
    if in_bytes and not completed:
        return f"{label} ({_format_bytes(total)})"
    amount = f"{_format_bytes(completed)} of {_format_bytes(total)}" if in_bytes else f"{completed}/{total} requests"
    if not 0 < completed <= total:
        return f"{label}: {amount}"
    minutes, seconds = divmod(round(elapsed_seconds * (total - completed) / completed), 60)
    return f"{label}: {amount}, {minutes:02}:{seconds:02} left"


def _format_bytes(size: float) -> str:
    """Format `size` with 3 significant digits and a decimal prefix, as in 1.50MB."""
    for prefix in ("", "k", "M", "G"):
        if size < 999.5:
            return f"{size:#.3g}".removesuffix(".") + f"{prefix}B"
        size /= 1000
    return f"{size:.2f}TB"
