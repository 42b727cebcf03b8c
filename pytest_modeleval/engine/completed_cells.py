"""The cells that a resumed run has already finished, and the checks that they match the remaining ones."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytest_modeleval.core.errors import ConfigurationError
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import Result
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.tasks.base import Task
from pytest_modeleval.tasks.discovery import Dataset
from pytest_modeleval.tasks.sample_store import SampleStore

#: By sample id and sample hash.
type _PromptHashes = Mapping[tuple[str, str], str | None]


class CompletedCells:
    """The stored `results` of a resumed run. It is empty in any other run."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = {result.key: result for result in results}
        # Both by model name.
        self._stored_digests = {result.model_tag: result.digest for result in self._results.values() if result.digest}
        self._changed_digests: dict[str, str] = {}

    def __contains__(self, cell: Cell) -> bool:
        return cell.key in self._results

    def get_result(self, cell: Cell, evaluate_cell: Callable[[Cell], Result]) -> Result:
        """Return the stored result of `cell`, or else that of `evaluate_cell`, unless the weights have changed."""
        if cell in self:
            return self._results[cell.key]
        if cell.model not in self._changed_digests:
            result = evaluate_cell(cell)
            if not result.digest or self._stored_digests.get(cell.model, result.digest) == result.digest:
                if result.accuracy is None:
                    return result
                return result.with_extras(**_compute_task_hashes(cell.dataset.task))
            self._changed_digests[cell.model] = result.digest
        error = (
            f"{cell.model} has other weights than in this run's finished cells: the digest was "
            f"{self._stored_digests[cell.model]}, and is {self._changed_digests[cell.model]}; "
            "restore them, or start a new run"
        )
        return Result(*cell.key, backend=cell.candidate.backend, status="error", error=error)

    def require_unchanged(self, cells: Sequence[Cell], sample_store: SampleStore) -> None:
        """Raise a `ConfigurationError` if the data, prompt or scorer of a completed one of `cells` has changed."""

        @functools.cache
        def compute_prompt_hashes(dataset: Dataset, sample_count: int | None) -> _PromptHashes:
            samples = sample_store.get_samples(dataset)[:sample_count]
            return {
                (sample.id, sample.hash): compute_hash(dataset.task.build_messages(sample.row)) for sample in samples
            }

        cell_ids_by_change: defaultdict[str, list[str]] = defaultdict(list)
        for cell in cells:
            _compute_task_hashes(cell.dataset.task)  # cached now, while the files still have the code that was imported
            if cell in self:
                prompt_hashes = compute_prompt_hashes(cell.dataset, cell.candidate.samples)
                for change in _find_changes(self._results[cell.key], cell.dataset.task, prompt_hashes):
                    cell_ids_by_change[change].append(repr(cell))
        messages = [
            f"the {change} of {format_truncated_list(cell_ids)} changed"
            for change, cell_ids in cell_ids_by_change.items()
        ]
        if messages:
            raise ConfigurationError("; ".join(messages))


def _find_changes(result: Result, task: Task[Any], prompt_hashes: _PromptHashes) -> Iterator[str]:
    stored_prompt_hashes = {(attempt.id, attempt.hash): attempt.prompt_hash for attempt in result.samples}
    task_hashes, extras = _compute_task_hashes(task), result.typed_extras
    if stored_prompt_hashes.keys() != prompt_hashes.keys():
        yield "data"
    elif stored_prompt_hashes != prompt_hashes or extras.request_hash != task_hashes["request_hash"]:
        yield "prompt"
    if extras.scorer_hash != task_hashes["scorer_hash"]:
        yield "scorer"


@functools.cache
def _compute_task_hashes(task: Task[Any]) -> dict[str, str]:
    """Return the extras that hash what the sample and prompt hashes do not cover."""
    function = getattr(task.scorer, "function", None)
    return {
        "request_hash": compute_hash([task.max_tokens, task.json_mode, task.schema, task.private]),
        "scorer_hash": compute_hash([task.scorer.describe(), function and function.get_source()]),
    }
