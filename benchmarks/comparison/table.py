"""A table of measurements that prints each row when it is complete, with ratios to the first row."""

from dataclasses import dataclass

from . import BenchmarkError
from .usage import ResourceUsage

#: The number of decimal places, by column heading.
_COLUMN_PRECISIONS = {"wall s": 2, "scoring s": 2, "CPU s": 2, "peak MB": 0, "tokens": 0, "accuracy": 3}
_NAME_WIDTH = 24
_COLUMN_WIDTH = 18


@dataclass(frozen=True)
class Measurement:
    """The metrics of one run."""

    usage: ResourceUsage
    token_count: int | None = None
    #: The mean over the cells.
    accuracy: float | None = None
    #: The part of the wall time in which pytest-modeleval's scorers ran on another harness's replies.
    scoring_seconds: float | None = None
    note: str = ""

    @property
    def metrics(self):
        """The values by column heading."""
        return {
            "wall s": self.usage.wall_seconds,
            "scoring s": self.scoring_seconds,
            "CPU s": self.usage.cpu_seconds,
            "peak MB": self.usage.peak_mb,
            "tokens": self.token_count,
            "accuracy": self.accuracy,
        }


class Table:
    """Print `title` and the headings. `shows_accuracy` adds that column, and `shows_ratios` adds the ratios."""

    def __init__(self, title, *, shows_accuracy=False, shows_ratios=True):
        self.has_failure = False
        self._columns = [column for column in _COLUMN_PRECISIONS if shows_accuracy or column != "accuracy"]
        self._needs_reference = shows_ratios
        #: The denominators of the ratios. It remains empty if the first row fails.
        self._reference_metrics = {}
        headings = "".join(column.rjust(_COLUMN_WIDTH) for column in self._columns)
        print(f"\n{title}\n{'':{_NAME_WIDTH}}{headings}", flush=True)

    def add_row(self, name, measure):
        """Print the row `name` with the Measurement from `measure()`. Return it, or None after a BenchmarkError."""
        is_reference = self._needs_reference
        self._needs_reference = False
        try:
            measurement = measure()
        except BenchmarkError as error:
            self.has_failure = True
            print(f"{name:{_NAME_WIDTH}}FAILED: {error}", flush=True)
            return None
        cells = "".join(self._format_cell(column, measurement.metrics[column]) for column in self._columns)
        print(f"{name:{_NAME_WIDTH}}{cells}  {self._format_notes(measurement)}".rstrip(), flush=True)
        if is_reference:
            self._reference_metrics = measurement.metrics
        return measurement

    def _format_cell(self, column, value):
        """Format `value` for `column`, with its ratio to the first row."""
        if value is None:
            return "-".rjust(_COLUMN_WIDTH)
        text = f"{value:,.{_COLUMN_PRECISIONS[column]}f}"
        if reference := self._reference_metrics.get(column):
            text += f" ({value / reference:.2f}x)"
        return text.rjust(_COLUMN_WIDTH)

    def _format_notes(self, measurement):
        """Return the note of `measurement`, and its wall time ratio without scoring."""
        notes = [measurement.note] if measurement.note else []
        reference_seconds = self._reference_metrics.get("wall s")
        if measurement.scoring_seconds and reference_seconds:
            ratio = (measurement.usage.wall_seconds - measurement.scoring_seconds) / reference_seconds
            notes.append(f"{ratio:.2f}x excluding its scoring")
        return "; ".join(notes)
