"""The order of a run's models and cells, which minimizes the number of model loads."""

import copy
from collections.abc import Sequence

from pytest_modeleval.config.candidates import Candidate, ModelKey
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.engine.cells import Cell


def order_test_parameters(
    candidates: Sequence[Candidate], cells: Sequence[Cell], settings: Settings
) -> list[Cell | Candidate]:
    """Return `cells` and `candidates` in the order of their tests.

    Each candidate follows its cells, in the order of `candidates`. Parameters with equal model keys are then moved
    next to the first of them.
    """
    cells_by_model: dict[str, list[Cell]] = {candidate.name: [] for candidate in candidates}
    for cell in sorted(cells, key=_get_cell_sort_key):
        cells_by_model[cell.model].append(cell)
    groups: dict[ModelKey, list[Cell | Candidate]] = {}
    for candidate in candidates:
        for cell in cells_by_model[candidate.name]:
            groups.setdefault(_get_group_key(cell.candidate, settings), []).append(cell)
        groups.setdefault(_get_group_key(candidate, settings), []).append(candidate)
    return [*group for group in groups.values()]


def assign_scopes(candidates: Sequence[Candidate], settings: Settings) -> dict[str, str]:
    """Return the xdist scheduling scope of each of `candidates`, by name.

    Candidates share a scope if their model keys differ at most in `num_ctx`, which can vary between the cells of one
    candidate. A scope has the name of its first candidate.
    """
    scopes_by_key: dict[ModelKey, str] = {}
    scopes = {}
    for candidate in candidates:
        key = copy.replace(_get_group_key(candidate, settings), num_ctx=0)
        scopes[candidate.name] = scopes_by_key.setdefault(key, candidate.name)
    return scopes


def _get_cell_sort_key(cell: Cell) -> tuple[bool, bool]:
    """Sort tasks that need another load last: those with their own context length, and those with a judge."""
    task = cell.dataset.task
    return bool(task.context_tokens), task.scorer.needs_judge


def _get_group_key(candidate: Candidate, settings: Settings) -> ModelKey:
    """Return the model key without the fields that differ between xdist workers, which must agree on the order."""
    if len(settings.endpoints) > 1:
        return copy.replace(candidate.model_key, endpoint=None, api_key_env=None, is_cloud=False)
    return candidate.model_key
