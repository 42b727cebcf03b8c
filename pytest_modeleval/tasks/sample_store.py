"""Load the samples of a run on demand, and cache them up to a limit."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ModelevalError
from pytest_modeleval.core.formatting import format_truncated_list
from pytest_modeleval.core.redaction import call_without_traceback
from pytest_modeleval.tasks.base import Sample, SampleSource
from pytest_modeleval.tasks.dataset import get_packaged_datasets_directory, load_samples
from pytest_modeleval.tasks.discovery import Dataset

MAX_CACHED_SAMPLES = 20_000


class SampleStore:
    """The samples of each dataset. `project_root` is pytest's root directory."""

    def __init__(self, settings: Settings, project_root: Path) -> None:
        self._settings = settings
        self._project_root = project_root
        self._samples: dict[Dataset, list[Sample]] = {}
        self._sample_counts: dict[Dataset, int] = {}
        #: The dataset that exceeded MAX_CACHED_SAMPLES. It stays cached until another one is loaded.
        self._overflow_dataset: Dataset | None = None
        self._cleanup = contextlib.ExitStack()

    def get_samples(self, dataset: Dataset) -> list[Sample]:
        """Return the samples of `dataset`, loading and downloading them if necessary."""
        if dataset in self._samples:
            return self._samples[dataset]
        task = dataset.task
        if dataset not in self._sample_counts:
            self._cleanup.callback(task.close)
        samples = call_without_traceback(task.private, lambda: task.load_samples(self._build_source(dataset)))
        self._sample_counts[dataset] = len(samples)
        # A suite's task is never evicted: loading it again would repeat its checks in a worker process.
        if self._overflow_dataset and not self._overflow_dataset.task.suite:
            del self._samples[self._overflow_dataset]
        self._samples[dataset] = samples
        self._overflow_dataset = dataset if sum(map(len, self._samples.values())) > MAX_CACHED_SAMPLES else None
        return samples

    def clear(self) -> None:
        """Drop the cached samples."""
        self._samples, self._overflow_dataset = {}, None

    def close(self) -> None:
        """Close every task that was loaded."""
        self._cleanup.close()

    def count_samples(self, dataset: Dataset) -> int:
        """Return the number of samples in `dataset`, without downloading anything."""
        if self.list_downloads(dataset):
            return dataset.task.published_sample_count
        return self._sample_counts.get(dataset) or len(self.get_samples(dataset))

    def list_downloads(self, dataset: Dataset) -> list[str]:
        """Describe each file that loading `dataset` would download."""
        return [] if dataset in self._samples else dataset.task.list_downloads(self._build_source(dataset))

    def list_errors(self, datasets: Sequence[Dataset], *, download: bool) -> Iterator[str]:
        """Load `datasets` and yield their error messages. Unless `download` is set, skip those that need a download.

        Nothing is downloaded after the first error, since the run will not start.
        """
        failed_suite_tasks: dict[str, None] = {}
        for dataset in datasets:
            try:
                if not self.list_downloads(dataset) or download:
                    self.get_samples(dataset)
            except ModelevalError as error:
                yield str(error)
                download = False
                if dataset.task.suite:
                    failed_suite_tasks[dataset.task.name] = None
        task_names = dict.fromkeys(dataset.task.name for dataset in datasets)
        other_tasks = [name for name in task_names if name not in failed_suite_tasks]
        if failed_suite_tasks and other_tasks:
            failed_names = format_truncated_list(list(failed_suite_tasks))
            yield f"To run without {failed_names}: --modeleval-tasks={','.join(other_tasks)}"

    def _build_source(self, dataset: Dataset) -> SampleSource:
        path = dataset.path
        if self._settings.datasets == get_packaged_datasets_directory() and not path.exists():
            # An error tells the user to save a file in this directory, so it must not be inside the package.
            path = self._project_root / "datasets" / dataset.task.name
        read_dataset = functools.partial(load_samples, dataset.task, dataset.path, dataset.language)
        return SampleSource(path=path, is_offline=self._settings.offline, read_dataset=read_dataset)
