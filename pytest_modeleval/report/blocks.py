"""The format-neutral content of a summary. All strings are plain text, which each renderer escapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

type Severity = Literal["", "success", "failure", "warning", "muted"]
type TableCell = str | StyledValue
type Block = Text | Heading | Command | Table | Record | Chart | Collapsible


class StyledValue(NamedTuple):
    """A table cell with a severity, a background color or a link."""

    text: str
    severity: Severity = ""
    #: An accuracy from 0 to 1 that sets the background color.
    heat: float | None = None
    #: The anchor of a `Collapsible`.
    link: str | None = None


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str
    severity: Severity = ""


@dataclass(frozen=True)
class Heading:
    """A heading within a section."""

    text: str


@dataclass(frozen=True)
class Command:
    """A shell command for the user to copy, after a `label` that says what it does."""

    label: str
    text: str


@dataclass(frozen=True)
class Table:
    """A table whose `rows` have one cell for each item of `header`."""

    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    #: One letter for each column: `l` aligns left, `r` aligns right and `w` wraps sentences. The last letter repeats.
    alignment: str = "lr"

    @property
    def column_alignments(self) -> str:
        """`alignment`, with exactly one letter for each column."""
        column_count = len(self.header)
        return self.alignment.ljust(column_count, self.alignment[-1])[:column_count]


@dataclass(frozen=True)
class Record:
    """The labeled `fields` of one object, such as a sample."""

    title: str
    fields: Sequence[tuple[str, str]]
    severity: Severity = ""


class Point(NamedTuple):
    """One model in a `Chart`."""

    rank: int
    name: str
    cost: float
    accuracy: float


@dataclass(frozen=True)
class Chart:
    """A scatter plot of accuracy against a cost, such as latency or memory."""

    cost_label: str
    points: Sequence[Point]

    @property
    def pareto_front(self) -> list[Point]:
        """The points that no other point dominates, in order of cost."""
        front: list[Point] = []
        for point in sorted(self.points, key=lambda point: (point.cost, -point.accuracy)):
            is_tie = front and (point.cost, point.accuracy) == (front[-1].cost, front[-1].accuracy)
            if not front or point.accuracy > front[-1].accuracy or is_tie:
                front.append(point)
        return front


@dataclass(frozen=True)
class Collapsible:
    """Blocks that the page shows when the reader expands `title`. The other formats omit them."""

    title: str
    blocks: Sequence[Block]
    anchor: str | None = None


@dataclass(frozen=True)
class Section:
    """A titled list of blocks, and the formats that show it."""

    title: str
    blocks: Sequence[Block]
    #: A section that is shown in Markdown must hold no text from a sample, a reply or a server.
    in_markdown: bool = False
    in_terminal: bool = False
    in_page: bool = True


@dataclass(frozen=True)
class Summary:
    """The complete report. `failed` is true if the results must fail the run."""

    headline: Text
    sections: Sequence[Section]
    failed: bool
    is_smoke: bool = False


def get_cell_text(cell: TableCell) -> str:
    """Return the text of `cell` without its style."""
    return cell if isinstance(cell, str) else cell.text


def format_number(value: float | None, digits: int = 0) -> str:
    """Return `value` with `digits` decimals, or "-" if it is None."""
    return "-" if value is None else f"{value:.{digits}f}"


def format_interval(low: float | None, high: float | None) -> str:
    """Return the accuracy interval from `low` to `high`, clamped to 0 and 1, or "-" if a bound is None."""
    return "-" if low is None or high is None else f"{max(0, low):.2f}-{min(1, high):.2f}"
