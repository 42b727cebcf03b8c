"""--modeleval-plan: prints what a run would do, after every check that needs no model."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_modeleval.backends.embedders import OLLAMA_PREFIX, find_missing_embedder, get_embedder_endpoint
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import Permission
from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.errors import ModelevalError, OptInRequiredError, RunError
from pytest_modeleval.core.formatting import format_count, format_single_line
from pytest_modeleval.core.redaction import call_without_traceback, get_redacted_message
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.planner import count_requests
from pytest_modeleval.engine.policy import RunOptions, resolve_policy
from pytest_modeleval.engine.scoring import ReplyScorer
from pytest_modeleval.plugin.collection import Collection
from pytest_modeleval.system.progress import Progress

_MAX_EXCERPT_CHARACTERS = 300


class DryRunPlugin:
    """Replaces pytest's test loop with the plan."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Build the plan, and count its errors as failed tests of `session`."""
        if session.testsfailed:  # pytest's own loop ends the run after a collection error
            session.items.clear()
            return None
        collection = Collection.find(session.config)
        if collection and collection.measured_cells:
            plan = _Plan(collection)
            plan.build()
            self._lines = plan.lines
            session.testsfailed += plan.error_count
        else:
            self._lines = ["No cell is selected. Name a directory whose tests use `result`, as in: pytest bench"]
            session.testsfailed += 1
        return True

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print the plan."""
        if self._lines:
            terminalreporter.section("modeleval plan")
        for line in self._lines:
            terminalreporter.write_line(format_single_line(line))


class _Plan:
    """The text of the plan for the measured cells of `collection`."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._settings = collection.settings
        self._downloads: list[str] = []
        self._runnable_cells: list[Cell] = []
        self._request_count = 0
        self.lines: list[str] = []
        self.error_count = 0

    def build(self) -> None:
        """Fill `lines` and `error_count`."""
        first_cell_by_task: dict[object, Cell] = {}
        cells_by_model: defaultdict[str, list[Cell]] = defaultdict(list)
        for cell in self._collection.measured_cells:
            first_cell_by_task.setdefault(cell.dataset.task, cell)
            cells_by_model[cell.model].append(cell)
        for cell in first_cell_by_task.values():
            self._add_task(cell)
        for cells in cells_by_model.values():
            self._add_model(cells)
        scorers = [cell.dataset.task.scorer for cell in self._runnable_cells]
        if (judge := self._collection.judge) and any(scorer.needs_judge for scorer in scorers):
            self.lines.append(f"The judge: {_describe_candidate(judge)}")
            self._check_candidate(judge, self._collection.permissions.get_judge_permission(judge))
        if any(scorer.needs_embedder for scorer in scorers):
            self._add_embedder()
        self._add_totals()

    def _add_task(self, cell: Cell) -> None:
        """Show the first prompt of the task of `cell`, and run its scorer on that sample's label."""
        dataset, task, sample_store = cell.dataset, cell.dataset.task, self._collection.sample_store
        title = f"{task.name}:{task.mode}, scored by {task.scorer.name}"
        self.lines.append(f"{title}, from {dataset.path}" if dataset.path.exists() else title)
        if downloads := sample_store.list_downloads(dataset):
            self._downloads += downloads
            return
        row = sample_store.get_samples(dataset)[0].row
        messages, label = task.build_messages(row), task.format_expected(row)
        if not task.private:
            for message in messages:
                self._add_excerpt(message["role"], message["content"])
            self._add_excerpt("label", label)
        if not (task.scorer.needs_embedder or task.scorer.needs_judge or task.has_tools):
            reply = Reply(label or "a reply")
            try:
                call_without_traceback(task.private, lambda: ReplyScorer(dataset).score_reply(row, messages, reply))
            except RunError as error:
                self._add_error(get_redacted_message(error) if task.private else str(error))

    def _add_excerpt(self, name: str, text: str | None) -> None:
        if text:
            ellipsis = "..." if len(text) > _MAX_EXCERPT_CHARACTERS else ""
            self.lines.append(f"  {name}: {text[:_MAX_EXCERPT_CHARACTERS]}{ellipsis}")

    def _add_model(self, cells: Sequence[Cell]) -> None:
        candidate = cells[0].candidate
        self.lines.append(_describe_candidate(candidate))
        if self._check_candidate(candidate, self._collection.permissions(candidate)):
            for cell in cells:
                self._add_runnable_cell(cell)
        else:
            self.lines += [f"  {cell}" for cell in cells]

    def _add_runnable_cell(self, cell: Cell) -> None:
        task = cell.dataset.task
        dataset_size = self._collection.sample_store.count_samples(cell.dataset)
        sample_count = min(dataset_size, cell.candidate.samples or dataset_size)
        policy = resolve_policy(cell, RunOptions(settings=self._settings))
        counts = count_requests(cell, policy, sample_count, task.get_repeat_count(self._settings.repeats))
        line = (
            f"  {cell}  {format_count(sample_count, 'sample')}, {format_count(counts.model_request_count, 'request')}"
        )
        if task.is_conversation:
            line += " and one for each further step"
        if counts.judge_request_count:
            line += f" and {counts.judge_request_count} to the judge"
        self.lines.append(line)
        self._runnable_cells.append(cell)
        self._request_count += counts.model_request_count + counts.judge_request_count

    def _check_candidate(self, candidate: Candidate, permission: Permission) -> bool:
        """Collect the downloads of `candidate`, and return whether it can run. If it cannot, add the reason."""
        backend_type = self._collection.backends[candidate.backend]
        try:
            with contextlib.closing(backend_type(self._settings, Progress(io.StringIO()))) as backend:
                self._downloads += list(backend.list_downloads(candidate, permission))
        except OptInRequiredError as error:
            self.lines.append(f"  would be skipped: {error}")
            return False
        except ModelevalError as error:
            self._add_error(str(error))
            return False
        return True

    def _add_embedder(self) -> None:
        name = self._settings.embed_model
        self.lines.append(f"The embedder: {name}")
        if name.startswith(OLLAMA_PREFIX):
            fields: dict[str, Any] = {"tag": name.removeprefix(OLLAMA_PREFIX), "name": "embedder"}
            embedder = Candidate(**fields, endpoint=get_embedder_endpoint(self._settings))
            self._check_candidate(embedder, Permission(download=True))
        elif repository := find_missing_embedder(name):
            self._downloads.append(f"{repository}, from Hugging Face")
            if self._settings.offline:
                self._add_error("it is not on this machine, and --modeleval-offline prevents its download")

    def _add_totals(self) -> None:
        self.lines.append("Downloads:" if self._downloads else "Downloads: none")
        self.lines += [f"  {download}" for download in dict.fromkeys(self._downloads)]
        size = f"{format_count(len(self._runnable_cells), 'cell')} and {format_count(self._request_count, 'request')}"
        outcome = f"{format_count(self.error_count, 'error')} to fix first" if self.error_count else "Nothing was run"
        self.lines.append(f"{size}, with warm-ups and no reuse. {outcome}.")
        if not self._runnable_cells and not self.error_count:
            self.error_count += 1
            self.lines.append("A run would fail, because it would measure nothing.")

    def _add_error(self, message: str) -> None:
        self.error_count += 1
        self.lines.append(f"  ERROR: {message}")


def _describe_candidate(candidate: Candidate) -> str:
    description = f"{candidate.name} on {candidate.backend}"
    if candidate.endpoint:
        description += f" at {candidate.endpoint}"
    return f"{description}, a cloud service" if candidate.is_cloud else description
