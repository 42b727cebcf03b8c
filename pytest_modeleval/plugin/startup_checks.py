"""Checks that run after collection and before any model loads, so that an error does not appear hours into a run."""

from collections.abc import Iterator, Sequence

import pytest

from pytest_modeleval.core.errors import ConfigurationError, ModelevalError
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.plugin.collection import Collection
from pytest_modeleval.plugin.resume import format_resume_error
from pytest_modeleval.plugin.resume_arguments import get_withheld_opt_ins
from pytest_modeleval.tasks.discovery import Dataset


def run_startup_checks(config: pytest.Config, collection: Collection) -> None:
    """Raise `ConfigurationError` unless the expected cells of `collection` can run. This loads their datasets."""
    datasets = list(dict.fromkeys(cell.dataset for cell in collection.expected_cells))
    errors = [*_list_judge_errors(collection, datasets), *_list_opt_in_errors(config, collection, datasets)]
    errors += collection.sample_store.list_errors(datasets, download=not (errors or collection.settings.plan))
    if errors:
        raise ConfigurationError("\n".join(dict.fromkeys(errors)))
    try:
        collection.completed_cells.require_unchanged(collection.measured_cells, collection.sample_store)
    except ModelevalError as error:
        raise ConfigurationError(format_resume_error(config, error)) from None


def _list_judge_errors(collection: Collection, datasets: Sequence[Dataset]) -> Iterator[str]:
    judged_tasks = list(dict.fromkeys(dataset.task.name for dataset in datasets if dataset.task.scorer.needs_judge))
    if not judged_tasks:
        return
    judge = collection.judge
    if not judge:
        names = format_truncated_list(judged_tasks)
        yield f"{names} needs a judge; name one in --modeleval-judge, or choose other --modeleval-tasks"
    elif judge.is_cloud and not collection.permissions.get_judge_permission(judge).cloud:
        yield f"the judge would send replies to a cloud service; to allow that, pass --modeleval-judge={judge.name}"


def _list_opt_in_errors(config: pytest.Config, collection: Collection, datasets: Sequence[Dataset]) -> Iterator[str]:
    """Naming a task is the opt-in for its downloads, so the tasks of an unverified run.json must be installed."""
    if "tasks" in get_withheld_opt_ins(config) and any(map(collection.sample_store.list_downloads, datasets)):
        tasks = ",".join(collection.settings.tasks)
        yield f"the tasks of the resumed run need a download; to allow that, pass --modeleval-tasks={tasks}"
