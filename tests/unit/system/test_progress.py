"""Progress output on a terminal and in a log."""

import io
import re
import subprocess
import sys
import threading

import pytest

from pytest_modeleval.system.progress import Progress

# One redraw: move to the line below, erase it, draw, and restore the cursor.
REDRAW_PATTERN = re.compile(r"\x1bD\x1bM\x1b7\x1b\[B\r\x1b\[K(.*?)\x1b8")


class FakeTerminal(io.StringIO):
    """A terminal of the default width, 80 columns."""

    def isatty(self):
        return True

    def list_status_lines(self):
        """Return the text of each redraw, without its colours."""
        return [re.sub(r"\x1b\[[\d;]*m", "", line).rstrip() for line in REDRAW_PATTERN.findall(self.getvalue())]


class FakeClock:
    def __init__(self):
        self.seconds = 0

    def __call__(self):
        return self.seconds


@pytest.mark.parametrize(("stream_type", "expected_counts"), [(FakeTerminal, range(26)), (io.StringIO, [10, 20])])
def test_a_terminal_shows_every_update_and_a_log_one_per_minute(stream_type, expected_counts):
    stream, clock = stream_type(), FakeClock()
    with Progress(stream, clock).show_bar("cell", 25) as update:
        for completed_count in range(1, 26):
            clock.seconds += 6
            update(completed_count)
    assert [count for count in range(26) if f" {count}/25 " in stream.getvalue()] == list(expected_counts)
    assert "cell: 10/25 requests, 01:30 left" in stream.getvalue()
    assert ("\x1b" in stream.getvalue()) == stream.isatty()


def test_a_short_download_is_one_plain_line_in_a_log():
    stream = io.StringIO()
    with Progress(stream, FakeClock()).show_bar("downloading model", 1_500_000, in_bytes=True) as update:
        update(1_500_000)
    assert stream.getvalue() == "modeleval: downloading model (1.50MB)\n"


@pytest.mark.parametrize(
    ("total_bytes", "expected_line"), [(999_600, "model: 250kB of 1.00MB, 03:00 left"), (0, "model: 250kB of 0.00B")]
)
def test_a_download_shows_the_remaining_time_only_if_its_size_is_known(total_bytes, expected_line):
    stream, clock = io.StringIO(), FakeClock()
    with Progress(stream, clock).show_bar("model", total_bytes, in_bytes=True) as update:
        clock.seconds += 60
        update(250_000)
    assert stream.getvalue().endswith(f"{expected_line}\n")


def test_a_terminal_is_drawn_only_below_the_cursor_without_a_thread_and_cleared_afterwards():
    terminal = FakeTerminal()
    initial_threads = set(threading.enumerate())
    with Progress(terminal).show_bar("漢字\n" * 100, 2):
        assert set(threading.enumerate()) <= initial_threads
    status_line, final_line = terminal.list_status_lines()
    assert len(status_line) + len(re.findall("[漢字]", status_line)) < 80  # these characters take two columns
    assert (final_line, REDRAW_PATTERN.sub("", terminal.getvalue())) == ("", "")


def test_a_label_is_not_interpreted_as_markup_or_as_escape_codes():
    terminal = FakeTerminal()
    with Progress(terminal).show_step("[tiny][/red] [bold]:smile: {x} \x1b[2J"):
        assert terminal.list_status_lines() == ["[tiny][/red] [bold]:smile: {x} \\u001b[2J"]


def test_a_permanent_line_erases_the_status_line_that_it_would_overwrite():
    terminal = FakeTerminal()
    progress = Progress(terminal)
    with progress.show_step("loading"):
        progress.write_line("warning")
        assert terminal.list_status_lines() == ["loading", ""]
        assert terminal.getvalue().endswith("\x1b8modeleval: warning\n")


def test_a_log_does_not_import_rich():
    script = (
        "import sys; from pytest_modeleval.system.progress import Progress\n"
        "with Progress(sys.stderr).show_bar('model', 1, in_bytes=True): print('rich' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
