"""Compares each result with the baseline, or creates its new baseline entry."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from pytest_modeleval.analysis import provenance
from pytest_modeleval.analysis.comparison import Comparison, GateRule, compare_result, get_vram_change
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.formatting import format_count
from pytest_modeleval.core.redaction import redact_result
from pytest_modeleval.core.results import Attempt, CellKey, Result
from pytest_modeleval.engine.policy import Baseline
from pytest_modeleval.storage.baseline import format_cell
from pytest_modeleval.storage.reader import detect_source_kind, merge_sources, read_source
from pytest_modeleval.tasks.base import Sample
from pytest_modeleval.tasks.discovery import Dataset


class BaselineNotFoundError(InputError):
    """`path` has no result with an accuracy."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, None, "there is no baseline here")


def read_baseline(path: Path, *, is_update: bool) -> Baseline:
    """Read the results at `path` that have an accuracy. If `is_update`, there need not be any."""
    is_baseline_directory = detect_source_kind(path) == "baseline"
    if is_update and not is_baseline_directory:
        raise InputError(path, None, "is a run's output, which is never changed; record into a separate directory")
    rows = merge_sources([read_source(path)]).rows if path.exists() else []
    if any(map(provenance.is_third_party_result, rows)):
        cause = "came from another harness's prompts, so it cannot gate; see it with `modeleval report --against`"
        raise InputError(path, None, cause)
    results = {row.key: row for row in rows if row.accuracy is not None}
    if not results and not is_update:
        raise BaselineNotFoundError(path)
    return Baseline(results=results, is_isolated=is_baseline_directory)


class Gate:
    """Checks results against the baseline at `path`. `cell_count` is the number of cells that the run compares."""

    def __init__(self, path: Path, settings: Settings, cell_count: int) -> None:
        self._settings = settings
        self._rule = GateRule(settings.gate, settings.tolerance, cell_count)
        self.baseline = read_baseline(path, is_update=settings.update_baseline)
        self._entries: dict[CellKey, str] = {}

    def check_result(
        self, result: Result, samples: Sequence[Sample], recheck_attempts: Callable[[Sequence[Attempt]], Result]
    ) -> Result:
        """Return `result` with its comparison. `samples` are all of the dataset's, selected or not.

        `recheck_attempts` returns the result with isolated replies in place of those of the given attempts.
        """
        sample_hashes = {sample.id: sample.hash for sample in samples}
        old = self.baseline.results.get(result.key)
        if old and result.is_private:
            old = redact_result(old)
        result, comparison = compare_result(old, result, self._rule, sample_hashes)
        if self._settings.update_baseline:
            if result.accuracy is not None:
                comparison = self._create_entry(old, result, comparison, sample_hashes)
        elif attempts := select_rechecks(result, comparison):
            result, comparison = compare_result(old, recheck_attempts(attempts), self._rule, sample_hashes)
            comparison = copy.replace(comparison, recheck_count=len(attempts))
        if comparison.is_failure and old and _get_unselected_attempts(old, result, sample_hashes):
            selection = _compute_covering_selection([*old.samples, *result.samples], sample_hashes)
            comparison = copy.replace(comparison, required_extent=selection)
        return comparison.attach_to_result(result)

    def pop_entry(self, key: CellKey) -> str | None:
        """Return the text of the new baseline file for the cell `key`, if any. Only the recorder writes it."""
        return self._entries.pop(key, None)

    def list_deleted_cells(self, datasets: Sequence[Dataset], listed_cells: Collection[CellKey]) -> list[CellKey]:
        """Return the baseline's cells that are gone from `datasets`, or from the candidates file's `listed_cells`."""
        dataset_keys = {dataset.key for dataset in datasets}
        deleted_cells = []
        for key, result in self.baseline.results.items():
            was_listed = result.typed_extras.listed_in == self._settings.candidates.name
            if key[1:] not in dataset_keys or (was_listed and key not in listed_cells):
                deleted_cells.append(key)
        return deleted_cells

    def _create_entry(
        self, old: Result | None, new: Result, comparison: Comparison, sample_hashes: Mapping[str, str]
    ) -> Comparison:
        """Merge `new` with the attempts of `old` that this run did not select, and return the updated `comparison`."""
        entry = new
        if old:
            unselected = _get_unselected_attempts(old, new, sample_hashes)
            has_changed_samples = any(sample_hashes[attempt.id] != attempt.hash for attempt in unselected)
            if unselected and (has_changed_samples or _is_another_model(old, new)):
                reason = (
                    f"not recorded: the baseline holds {format_count(len(unselected), 'more attempt')} from before the "
                    "model or the data changed; record them too, or first delete the cell's file"
                )
                return copy.replace(comparison, verdict="unchecked", reason=reason)
            entry = copy.replace(new, samples=(*map(_keep_unchanged_score, new.samples), *unselected))
            if old.vram_resident_mb and new.vram_resident_mb and not get_vram_change(old, new):
                entry = copy.replace(entry, vram_resident_mb=old.vram_resident_mb)
        self._entries[new.key] = format_cell(entry)
        return copy.replace(comparison, verdict="recorded", reason="", smallest_drop=None, uncompared=0)


def select_rechecks(result: Result, comparison: Comparison) -> list[Attempt]:
    """Return the attempts that the prompt cache may have changed, if the cell or its pooled verdict may fail."""
    has_score_change = any(attempt.change for attempt in result.samples)
    may_fail = comparison.verdict == "drift" or (comparison.by_test and has_score_change)
    if not (may_fail and provenance.is_repeatable(result)):
        return []
    if not comparison.paired:  # a CSV has no attempts to compare with
        return list(result.samples)
    # Improved attempts are included, or the recheck would favor the new model.
    return [attempt for attempt in result.samples if attempt.change or _has_changed_reply(attempt)]


def _has_changed_reply(attempt: Attempt) -> bool:
    return attempt.baseline_reply not in (None, attempt.reply)


def _keep_unchanged_score(attempt: Attempt) -> Attempt:
    """The last digits of a similarity depend on the embedding batch, and would add noise to the baseline's diff."""
    is_unchanged = attempt.baseline_reply == attempt.reply and attempt.baseline_score is not None and not attempt.change
    return copy.replace(attempt, score=attempt.baseline_score) if is_unchanged else attempt


def _get_unselected_attempts(old: Result, new: Result, sample_hashes: Mapping[str, str]) -> list[Attempt]:
    """Return the attempts of `old` that `new` lacks, for the samples that the dataset still has."""
    selected_keys = {(attempt.id, attempt.repeat) for attempt in new.samples}
    return [
        attempt
        for attempt in old.samples
        if attempt.id in sample_hashes and (attempt.id, attempt.repeat) not in selected_keys
    ]


def _compute_covering_selection(attempts: Sequence[Attempt], sample_hashes: Mapping[str, str]) -> tuple[int, int]:
    """Return the sample count and the repeat count with which a run includes all `attempts`."""
    sample_ids = {attempt.id for attempt in attempts}
    sample_count = max(number for number, sample_id in enumerate(sample_hashes, start=1) if sample_id in sample_ids)
    return sample_count, 1 + max(attempt.repeat for attempt in attempts)


def _is_another_model(old: Result, new: Result) -> bool:
    if provenance.find_changes(old, new) or provenance.list_scorer_changes(old, new):
        return True
    # Without a digest, only the replies can show a change.
    has_changed_replies = any(map(_has_changed_reply, new.samples))
    return not provenance.has_same_weights(old, new) and provenance.is_repeatable(new) and has_changed_replies
