"""The facade that the plugin calls: results for cells, and loaded models for tests."""

import copy
import functools
from collections.abc import Mapping, Sequence

from pytest_modeleval.backends.base import Backend
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import PermissionResolver
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import Failure, ModelevalError
from pytest_modeleval.core.redaction import call_without_traceback
from pytest_modeleval.core.results import Attempt, Result
from pytest_modeleval.engine.aggregation import build_result
from pytest_modeleval.engine.cell_execution import ExecutionContext
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.embeddings import EmbeddingCache
from pytest_modeleval.engine.executor import BatchExecutor
from pytest_modeleval.engine.gate import Gate
from pytest_modeleval.engine.judge import JudgeClient
from pytest_modeleval.engine.model_handle import ModelHandle
from pytest_modeleval.engine.model_manager import ModelManager
from pytest_modeleval.engine.planner import plan_batches
from pytest_modeleval.engine.policy import RunOptions
from pytest_modeleval.engine.records import Batch, FinishedCell
from pytest_modeleval.engine.scoring import ReplyScorer, score_responses
from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.system.progress import Progress
from pytest_modeleval.tasks.sample_store import SampleStore

MAX_CACHED_ATTEMPTS = 10_000


class Engine:
    """Evaluates each cell once, when a test first needs it.

    `cells` are those that the run is expected to evaluate, in test order. Any other cell gets a batch of its own.
    `gate` checks or records each result. For `stops_on_failure` see `RunOptions`, and for `max_tokens_hint` see
    `build_result`.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        *,
        settings: Settings,
        backend_types: Mapping[str, type[Backend]],
        permissions: PermissionResolver,
        sample_store: SampleStore,
        progress: Progress,
        judge: Candidate | None = None,
        gate: Gate | None = None,
        stops_on_failure: bool = False,
        max_tokens_hint: str | None = None,
    ) -> None:
        self._settings = settings
        self._judge = judge
        self._gate = gate
        self._max_tokens_hint = max_tokens_hint
        self._batches = {cell: batch for batch in plan_batches(cells) for cell in batch.cells}
        self._cache = Cache(progress.write_line)
        self._models = ModelManager(settings, backend_types, permissions, self._cache, progress)
        baseline = gate.baseline if gate else None
        self._context = ExecutionContext(
            options=RunOptions(settings=settings, baseline=baseline, stops_on_failure=stops_on_failure),
            models=self._models,
            cache=self._cache,
            sample_store=sample_store,
            progress=progress,
        )
        self._executor: BatchExecutor | None = None
        #: For the cells of the current batch that have started and have no result yet.
        self._scorers: dict[Cell, ReplyScorer] = {}
        #: The latest results of one candidate, for further tests of the same cells.
        self._results: dict[Cell, Result] = {}

    def get_result(self, cell: Cell) -> Result:
        """Return the result of `cell`. If the run fails or the cell is skipped, the result has an `error`."""
        if cell not in self._results:
            self._evict_results(cell.model)
            self._results[cell] = self._evaluate_cell(cell)
        return self._results[cell]

    def get_model(self, candidate: Candidate) -> ModelHandle:
        """Load `candidate` with one slot, for a test's own requests. Raises `ModelevalError`."""
        model, _ = self._models.load_model(candidate, single_slot=True)
        return ModelHandle(candidate, model)

    def unload_model(self) -> None:
        """Unload the current model after an interruption, which may have left its server busy or half started."""
        self._models.unload_model()

    def close(self) -> None:
        """Free the results, stop all managed servers and close the cache."""
        self._executor = None
        self._scorers.clear()
        self._results.clear()
        try:
            self._models.close()
        finally:
            self._cache.close()

    def _evict_results(self, model_name: str) -> None:
        """Bound the memory. A cell's tests are adjacent, unless another plugin has reordered them."""
        has_other_model = any(cell.model != model_name for cell in self._results)
        if has_other_model or sum(len(result.samples) for result in self._results.values()) > MAX_CACHED_ATTEMPTS:
            self._results.clear()

    def _get_executor(self, cell: Cell) -> BatchExecutor:
        batch = self._batches.get(cell) or plan_batches([cell])[0]
        if not self._executor or self._executor.batch is not batch:
            self._scorers.clear()
            self._executor = BatchExecutor(batch, self._context, functools.partial(self._prepare_scoring, batch))
        return self._executor

    def _prepare_scoring(self, batch: Batch, cell: Cell) -> Failure | None:
        """Fetch the judge and the embedder of `cell`, so that it generates no replies that cannot be scored."""
        task = cell.dataset.task
        store = None if task.private else self._cache
        judge = embeddings = None
        if self._judge and (task.scorer.needs_judge or _has_later_judged_suite_cell(batch, cell)):
            try:
                judge = JudgeClient(self._judge, self._settings, self._models, store)
            except ModelevalError as error:  # an error even without an opt-in: the cell's own model was selected
                return copy.replace(Failure.from_error(error, "judge"), kind="error")
        if task.scorer.needs_embedder:
            embedder = self._models.get_embedder(cell.candidate)
            embeddings = EmbeddingCache(embedder, store, allows_reads=self._settings.allows_cache_reads)
        self._scorers[cell] = ReplyScorer(cell.dataset, embeddings, judge if task.scorer.needs_judge else None)
        return None

    def _evaluate_cell(self, cell: Cell) -> Result:
        executor = self._get_executor(cell)
        finished = executor.execute_cell(cell)
        scorer = self._scorers.pop(cell, None)
        if not (finished.measurement and scorer):
            return self._build_result(finished, {})
        is_private, progress = cell.dataset.task.private, self._context.progress
        try:
            # Rebinding `finished` frees the unscored responses before the attempts are built.
            finished = call_without_traceback(is_private, lambda: score_responses(finished, scorer, progress))
            result = call_without_traceback(is_private, lambda: self._check_result(executor, finished, scorer))
        except ModelevalError as error:
            failure = Failure.from_error(error, "score")
            result = self._build_result(copy.replace(finished, measurement=None, failure=failure), {})
        if result.status == "error":
            self._models.unload_model()
        return result

    def _check_result(self, executor: BatchExecutor, finished: FinishedCell, scorer: ReplyScorer) -> Result:
        """Build the result of the scored cell `finished`, and pass it through the gate, if any."""

        def recheck_attempts(attempts: Sequence[Attempt]) -> Result:
            assert finished.measurement
            keys = {(attempt.id, attempt.repeat) for attempt in attempts}
            items = [item for item in finished.measurement.requests.items if (item.sample.id, item.repeat) in keys]
            if scorer.judge:
                scorer.judge.disable_cache_reads()
            rechecked = score_responses(executor.recheck_items(finished, items), scorer, self._context.progress)
            return self._build_result(rechecked, scorer.get_digests())

        if not self._gate:
            return self._build_result(finished, scorer.get_digests())
        samples = self._context.sample_store.get_samples(finished.cell.dataset)
        return self._gate.check_result(self._build_result(finished, scorer.get_digests()), samples, recheck_attempts)

    def _build_result(self, finished: FinishedCell, digests: Mapping[str, str | None]) -> Result:
        return build_result(finished, self._settings, digests, self._max_tokens_hint)


def _has_later_judged_suite_cell(batch: Batch, cell: Cell) -> bool:
    """A suite takes hours and has no overall score without its judge, so its first cell already checks the judge."""
    if not cell.dataset.task.suite:
        return False
    later_tasks = (later_cell.dataset.task for later_cell in batch.list_later_cells(cell))
    return any(task.suite and task.scorer.needs_judge for task in later_tasks)
