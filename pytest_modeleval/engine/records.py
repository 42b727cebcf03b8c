"""The immutable records that planning, execution and aggregation exchange.

Those that can hold the text of a private task have no `repr`, since pytest prints the arguments in a traceback.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_modeleval.config.candidates import ModelKey
from pytest_modeleval.core.chat import Message, Reply, Request
from pytest_modeleval.core.errors import Failure
from pytest_modeleval.core.hardware_info import HardwareInfo
from pytest_modeleval.core.model_info import RequestDeviations, Weights
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.scorers.base import Score
from pytest_modeleval.storage.checkpoints import Timing
from pytest_modeleval.storage.response_cache import ModelInfo, RequestMode
from pytest_modeleval.system.memory_monitor import MemoryUsage
from pytest_modeleval.tasks.base import Sample


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """Consecutive cells that share one model load, in test order."""

    model_key: ModelKey
    cells: tuple[Cell, ...]

    def list_later_cells(self, cell: Cell) -> Sequence[Cell]:
        """Return the cells after `cell`. Earlier ones have run, if only on a worker that has since crashed."""
        return self.cells[self.cells.index(cell) + 1 :]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False, eq=False)
class WorkItem:
    """One repeat of one sample. It takes one request, or several in a conversation."""

    #: In `CellRequests.items`.
    index: int
    sample: Sample
    repeat: int
    #: A request with this repeat's settings, shared by all its items.
    template: Request
    messages: Sequence[Message]
    tools: Sequence[Message]

    def build_request(self, *, isolated: bool = False, stops_loops: bool = False) -> Request:
        """Return the item's first request, with the fields `isolated` and `stops_loops`."""
        return copy.replace(
            self.template, messages=self.messages, tools=self.tools, isolated=isolated, stops_loops=stops_loops
        )


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class CellRequests:
    """All work of one cell."""

    samples: Sequence[Sample]
    #: The warm-up prompt, with the settings of the first repeat.
    template: Request
    #: Ordered by repeat, then by sample.
    items: Sequence[WorkItem]

    @property
    def first_repeat_items(self) -> Sequence[WorkItem]:
        """The items that can be timed: later repeats have the same prompts."""
        return self.items[: len(self.samples)]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Response:
    """The reply to one `WorkItem`."""

    reply: Reply
    request_mode: RequestMode
    is_cached: bool
    #: None until scoring, unless it is known when the attempt ends, as for a conversation or a refusal.
    score: Score | None = None


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Measurement:
    """The responses of one cell, and the conditions under which they were generated."""

    requests: CellRequests
    #: By item index. After a failure, an unfinished item has None.
    responses: Sequence[Response | None]
    #: By item index. A timing remains valid when an isolated request replaces its reply.
    timings: Mapping[int, Timing]
    model_info: ModelInfo
    #: As of the warm-up, which can differ from `model_info.hardware`.
    hardware: HardwareInfo
    memory: MemoryUsage
    deviations: RequestDeviations
    #: Contention and restarts.
    server_warnings: Sequence[str]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class FinishedCell:
    """The output of executing one cell."""

    cell: Cell
    #: None if the cell failed before its first sample.
    measurement: Measurement | None
    failure: Failure | None
    #: Only for a task that needs them. They are known even if the model fails to load.
    weights: Weights | None = None
