"""Executes the cells of one batch on one model load, and recovers from failures of the server."""

import copy
import functools
from collections.abc import Callable, Sequence

from pytest_modeleval.core.errors import Failure, ModelevalError
from pytest_modeleval.core.formatting import format_single_line
from pytest_modeleval.core.model_info import Weights
from pytest_modeleval.core.redaction import call_without_traceback
from pytest_modeleval.engine.aggregation import format_failure
from pytest_modeleval.engine.cell_execution import CellExecution, ExecutionContext
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.policy import ExecutionPolicy, ModelCapabilities, resolve_policy
from pytest_modeleval.engine.records import Batch, FinishedCell, WorkItem
from pytest_modeleval.engine.requests import build_work_items

_RESTART_WARNING = "the server crashed or timed out during this cell, and was restarted"

type _Step = Callable[[CellExecution], None]


class BatchExecutor:
    """Executes the cells of `batch` when their tests need them, and earlier only where that saves a model load.

    `prepare_scoring` is called before a cell's first request. It returns the failure, if any, that makes the cell's
    replies impossible to score.
    """

    def __init__(
        self, batch: Batch, context: ExecutionContext, prepare_scoring: Callable[[Cell], Failure | None]
    ) -> None:
        self.batch = batch
        self._context = context
        self._prepare_scoring = prepare_scoring
        # Prefetched cells: after their latency phase, and after their last request.
        self._timed_cells: dict[Cell, CellExecution] = {}
        self._finished_cells: dict[Cell, FinishedCell] = {}
        self._weights: Weights | None = None
        self._has_concurrency_failed = False
        self._has_restart_failed = False

    def execute_cell(self, cell: Cell) -> FinishedCell:
        """Generate all responses of `cell`, unless they were prefetched."""
        if cell not in self._finished_cells and self._finish_cell(cell):
            for later_cell in self.batch.list_later_cells(cell):
                if later_cell not in self._finished_cells:
                    self._finish_cell(later_cell)
        return self._finished_cells.pop(cell)

    def recheck_items(self, finished: FinishedCell, items: Sequence[WorkItem]) -> FinishedCell:
        """Return `finished` with unscored responses to `items` from isolated requests."""
        assert finished.measurement
        execution = self._create_execution(finished.cell)
        measurement = execution.recheck_items(finished.measurement, items)
        return copy.replace(finished, measurement=measurement, failure=execution.failure)

    def _finish_cell(self, cell: Cell) -> bool:
        """Run the remaining phases of `cell`. Return whether the later cells should follow before the judge loads."""
        if execution := self._timed_cells.pop(cell, None):
            if not execution.failure:
                execution = self._run_with_restart(execution, self._send_untimed_requests, self._run_all_phases)
        else:
            execution = self._run_with_restart(self._create_execution(cell), self._run_all_phases)
        self._finished_cells[cell] = FinishedCell(
            cell=cell,
            measurement=execution.get_measurement(),
            failure=execution.failure,
            weights=self._weights if cell.dataset.task.needs_weights_info else None,
        )
        return execution.policy.prefetches_before_judging and not execution.failure

    def _create_execution(self, cell: Cell) -> CellExecution:
        return CellExecution(cell, self._context, self._resolve_policy)

    def _resolve_policy(self, cell: Cell, capabilities: ModelCapabilities) -> ExecutionPolicy:
        policy = resolve_policy(cell, self._context.options, capabilities)
        return policy.disable_concurrency() if self._has_concurrency_failed else policy

    def _run_all_phases(self, execution: CellExecution) -> None:
        self._run_latency_phase(execution)
        self._send_untimed_requests(execution)

    def _run_latency_phase(self, execution: CellExecution) -> None:
        cell, context = execution.cell, self._context
        task = cell.dataset.task
        # Before `_prepare_scoring`, so that a skipped model downloads no embedder or judge.
        last_model_info = context.models.open_model(cell.candidate)
        if task.needs_weights_info and not self._weights:
            self._weights = context.models.get_weights()
        execution.failure = self._prepare_scoring(cell)
        if not execution.failure:
            samples = context.sample_store.get_samples(cell.dataset)[: cell.candidate.samples]
            requests = build_work_items(cell, samples, task.get_repeat_count(context.options.settings.repeats))
            execution.run_latency_phase(requests, last_model_info)

    def _send_untimed_requests(self, execution: CellExecution) -> None:
        is_concurrent = execution.is_concurrency_worthwhile()
        if is_concurrent:
            self._time_later_cells(execution)
        execution.start_embedder_import()
        if is_concurrent and (failure := execution.run_concurrent_phase()):
            self._has_concurrency_failed = True
            if self._context.models.has_crashed:
                execution.server_warnings.append(_RESTART_WARNING)
            self._report_failure(f"{execution.cell.model} continues with one request at a time", execution, failure)
        execution.run_sequential_phase()

    def _time_later_cells(self, execution: CellExecution) -> None:
        """Run the latency phase of the later cells now, because a model with several slots cannot be timed."""
        policy = execution.policy
        if not (policy.allows_prefetch and policy.latency_sample_count):
            return
        for cell in self.batch.list_later_cells(execution.cell):
            if cell in self._timed_cells or cell in self._finished_cells:
                continue
            # Such a cell reloads the model anyway, and its requests must follow its warm-up without interruption.
            if self._resolve_policy(cell, execution.capabilities).requires_single_slot:
                break
            self._timed_cells[cell] = self._run_with_restart(self._create_execution(cell), self._run_latency_phase)

    def _run_with_restart(self, first: CellExecution, step: _Step, retry_step: _Step | None = None) -> CellExecution:
        """Run `step` on `first`. If a managed server crashes, continue the cell from the cache on a new server.

        The new execution runs `retry_step`, or else `step`. If it fails too, the batch gets no more restarts, and the
        execution with more responses is returned.
        """
        has_crashed = self._run_step(first, step)
        if not (first.failure and has_crashed) or self._has_restart_failed:
            return first
        self._report_failure(f"{first.cell} continues on a new server", first, first.failure)
        second = self._create_execution(first.cell)
        self._run_step(second, retry_step or step)
        second.server_warnings.append(_RESTART_WARNING)
        if not second.failure:
            return second
        self._has_restart_failed = True
        return max(second, first, key=_count_responses)

    def _run_step(self, execution: CellExecution, step: _Step) -> bool:
        """Run `step` on `execution`, and unload the model after an error. Return whether its managed server crashed."""
        try:
            call_without_traceback(execution.cell.dataset.task.private, functools.partial(step, execution))
        except ModelevalError as error:
            execution.failure = Failure.from_error(error, "load")
        if not execution.failure or execution.failure.kind == "skipped":
            return False
        has_crashed = self._context.models.has_crashed
        self._context.models.unload_model()
        return has_crashed

    def _report_failure(self, action: str, execution: CellExecution, failure: Failure) -> None:
        message = format_failure(failure, is_private=execution.cell.dataset.task.private)
        self._context.progress.write_line(f"{action}: {format_single_line(message)}")


def _count_responses(execution: CellExecution) -> int:
    """Return the number of finished items, or -1 if there is no measurement."""
    measurement = execution.get_measurement()
    return sum(response is not None for response in measurement.responses) if measurement else -1
