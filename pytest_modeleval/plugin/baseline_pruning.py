"""Handle the cells of a baseline that the project no longer has."""

from collections.abc import Collection
from typing import NamedTuple

import pytest

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.formatting import format_count, format_truncated_list
from pytest_modeleval.core.results import CellKey, format_cell_id
from pytest_modeleval.plugin.options import get_cli_options, get_ini_arguments
from pytest_modeleval.plugin.rerun_commands import CommandBuilder
from pytest_modeleval.storage import baseline
from pytest_modeleval.storage.run_directory import RunLevelFailure


class PruningOutcome(NamedTuple):
    """A line for the terminal summary, a failure of the run, or neither."""

    message: str = ""
    failure: RunLevelFailure | None = None


def prune_baseline(
    config: pytest.Config, settings: Settings, deleted_cells: Collection[CellKey], *, is_complete: bool
) -> PruningOutcome:
    """Remove `deleted_cells` from the baseline if this run records all cells. They fail a run that does not record.

    `is_complete` is whether the run measured every cell that it selected.
    """
    if not (settings.baseline and deleted_cells):
        return PruningOutcome()
    keys = sorted(deleted_cells)
    cell_ids = format_truncated_list(list(map(format_cell_id, keys)))
    cells = f"{format_count(len(keys), 'cell')} that the candidates or the datasets no longer have: {cell_ids}."
    fix_command = CommandBuilder(config, settings).build_remove_command(keys)
    if not settings.update_baseline:
        hint = "A run of all cells with --modeleval-update-baseline also removes such cells."
        return PruningOutcome(
            failure=RunLevelFailure(text=f"The baseline contains {cells} {hint}", fix_command=fix_command)
        )
    if not (is_complete and _selects_all_cells(config, settings)):
        return PruningOutcome(
            f"A partial run prunes nothing, so the baseline still contains {cells} To remove them: {fix_command}"
        )
    try:
        for key in keys:
            baseline.remove_cell(settings.baseline, key)
    except RunError as error:
        return PruningOutcome(
            failure=RunLevelFailure(text=f"{error}. It still contains {cells}", fix_command=fix_command)
        )
    return PruningOutcome(f"Removed from the baseline {cells}")


def _selects_all_cells(config: pytest.Config, settings: Settings) -> bool:
    return not (
        any(config.getoption(name, None) for name in ("keyword", "markexpr", "deselect", "lf", "stepwise"))
        or any("::" in path for path in config.args)
        or any((settings.model, settings.tasks, settings.languages, settings.samples))
        or {"candidates", "datasets"} & get_cli_options(config).keys()
        or get_ini_arguments(config)
    )
