"""Draw a transient status line on a terminal with rich."""

import contextlib
import os
from typing import TextIO

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from pytest_modeleval.core.formatting import format_single_line

# rich's `Live` erases the cursor's line, which pytest is still writing, and rich has no code to save the cursor.
# Scroll if the cursor is on the last line, save it, and erase the line below.
_ENTER_LINE_BELOW = "\x1bD\x1bM\x1b7\x1b[B\r\x1b[K"
_RESTORE_CURSOR = "\x1b8"
_MIN_BAR_WIDTH = 5
_MAX_BAR_WIDTH = 20
_DEFAULT_TERMINAL_WIDTH = 80


class StatusLine:
    """The line below the cursor of the terminal `stream`. It is redrawn only on a call, never by a thread."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = Console(file=stream, force_terminal=True, force_jupyter=False)

    def draw(self, text: str, fraction: float | None = None) -> None:
        """Show `text` literally, truncated to one line. A bar for the completed `fraction` follows if it fits."""
        # The last column stays empty, because some terminals wrap as soon as it is written.
        width = self._get_terminal_width() - 1
        label = Text(format_single_line(text).expandtabs())
        label.truncate(width, overflow="ellipsis")
        bar_width = min(_MAX_BAR_WIDTH, width - label.cell_len - 1)
        self._console.size = (width, 1)
        with self._console.capture() as capture:
            self._console.print(label, end="", no_wrap=True)
            if fraction is not None and bar_width >= _MIN_BAR_WIDTH:
                self._console.print(" ", ProgressBar(total=1, completed=fraction, width=bar_width), end="")
        self._replace_line(capture.get())

    def clear(self) -> None:
        """Erase the line."""
        self._replace_line("")

    def _get_terminal_width(self) -> int:
        """Query `stream` itself. rich queries the standard streams, which pytest has redirected."""
        with contextlib.suppress(OSError):
            return os.get_terminal_size(self._stream.fileno()).columns or _DEFAULT_TERMINAL_WIDTH
        return _DEFAULT_TERMINAL_WIDTH

    def _replace_line(self, content: str) -> None:
        """Use one write, so that no other output arrives while the cursor is displaced."""
        self._stream.write(f"{_ENTER_LINE_BELOW}{content}{_RESTORE_CURSOR}")
        self._stream.flush()
