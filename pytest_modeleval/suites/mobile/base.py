"""The base class of the mobile tasks: the protocol's settings, and loading the published files."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, override

from pydantic import AfterValidator

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core import limits
from pytest_modeleval.core.csv_reader import CsvReader
from pytest_modeleval.core.errors import FieldError, InputError
from pytest_modeleval.core.files import parse_json_lines, read_text
from pytest_modeleval.core.formatting import format_count
from pytest_modeleval.core.model_info import Weights
from pytest_modeleval.core.results import Attempt, Result
from pytest_modeleval.core.validation import normalize_field_name
from pytest_modeleval.scorers.base import Score, ScoringContext
from pytest_modeleval.suites.mobile import protocol
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.deviations import list_model_deviations
from pytest_modeleval.suites.mobile.eligibility import describe_weights
from pytest_modeleval.suites.mobile.worker import Worker, WorkerCrashedError
from pytest_modeleval.system.progress import Progress
from pytest_modeleval.tasks.base import Row, Sample, SampleSource, Task, count_correct

_SCORER_FAILURE_KEY = "scorer_fault"


def _require_non_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


#: Text that is neither stripped nor normalized, so that the model receives it as published.
VerbatimText = Annotated[str, AfterValidator(_require_non_blank)]
#: The line number and the fields of a row in a file.
type Record = tuple[int, dict[str, Any]]


class MobileTask[RowT: Row](Task[RowT]):
    """A task of the mobile set. An instance serves one run, and can score only after its samples are loaded."""

    suite = protocol.SUITE_NAME
    is_opt_in = True
    needs_weights_info = True
    context_tokens = protocol.CONTEXT_TOKENS
    scorer_varies = True
    id_field = "id"
    #: The `data_hash` of the published samples, if they are public.
    published_data_hash: str | None = None
    _worker: Worker | None = None

    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        """Return the files that `load_from_assets` will request from `assets`."""
        raise NotImplementedError

    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        """Fetch and validate all that the task needs from `assets`, so that a setup error precedes any request."""
        raise NotImplementedError

    def list_task_deviations(self) -> Iterator[str]:
        """Yield each way in which the task's prompts or scorer deviate from the protocol."""
        yield from ()

    @override
    def list_downloads(self, source: SampleSource) -> list[str]:
        assets = _create_asset_store(source)
        return [f"{asset.name}, from {asset.host}" for asset in assets.list_missing(self.list_assets(assets))]

    @override
    def load_samples(self, source: SampleSource) -> list[Sample]:
        return self.load_from_assets(_create_asset_store(source))

    @override
    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def start_worker(self, module_name: str, **environment: str) -> None:
        """Start the task's worker for `module_name` with the `environment` variables, unless it is running."""
        self._worker = self._worker or Worker(module_name, environment)
        self._worker.start()

    @property
    def worker(self) -> Worker:
        """The worker that `start_worker` created."""
        assert self._worker
        return self._worker

    @override
    def get_repeat_count(self, requested_count: int | None) -> int:
        return requested_count or protocol.REPEATS

    @override
    def apply_defaults(self, candidate: Candidate) -> Candidate:
        return candidate.apply_task_defaults(protocol.CONTEXT_TOKENS, protocol.get_temperature(candidate.think))

    def read_csv_records(self, path: Path) -> Iterable[Record]:
        """Return the records of the CSV file at `path`, which must have the task's columns."""
        reader = CsvReader(path, read_text(path, limits.DATA_FILE), {self.id_field, *self.columns})
        if missing_columns := [name.replace("_", " ") for name in self.columns if name not in reader.header]:
            raise InputError(path, None, f"has no header row with the columns {', '.join(missing_columns)}")
        return reader

    def build_samples(self, path: Path, records: Iterable[Record]) -> list[Sample]:
        """Validate `records` and convert them to samples. Errors name `path`."""
        samples: dict[str, Sample] = {}
        for line_number, fields in records:
            try:
                row = self.read_row(ScoringContext(fields=fields))
            except FieldError as error:
                raise InputError(path, line_number, str(error)) from None
            sample = Sample.from_row(row, fields.get(self.id_field))
            if sample.id in samples:
                raise InputError(path, line_number, f"the sample {sample.id} appears twice")
            samples[sample.id] = sample
        if not samples:
            raise InputError(path, None, "holds no samples")
        return list(samples.values())

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return count_correct(attempts)

    @override
    def list_warnings(self, attempts: Sequence[tuple[RowT, Attempt]]) -> Iterator[str]:
        if count := sum(_SCORER_FAILURE_KEY in attempt.details for _, attempt in attempts):
            attempt_count = format_count(count, "attempt")
            yield f"the scorer crashed or hung on {attempt_count}, which scored 0 ({_SCORER_FAILURE_KEY})"

    @override
    def annotate_result(self, result: Result, candidate: Candidate, weights: Weights | None) -> Result:
        result = result.with_extras(
            suite=self.suite, window=candidate.num_ctx, reasoning=candidate.think, admission=describe_weights(weights)
        )
        if result.accuracy is None:
            return result
        deviations = [
            *self._list_sample_deviations(result),
            *self.list_task_deviations(),
            *list_model_deviations(result, candidate),
        ]
        return result.with_extras(departures=deviations)

    def _list_sample_deviations(self, result: Result) -> Iterator[str]:
        if result.n_samples != self.published_sample_count:
            yield f"{format_count(result.n_samples or 0, 'sample')}, not {self.published_sample_count}"
        elif self.published_data_hash not in (None, result.typed_extras.data_hash):
            yield "the samples are not the published ones, in their order"
        repeat_count, expected_count = result.typed_extras.settings["repeats"], self.get_repeat_count(None)
        if repeat_count < expected_count:
            yield f"{format_count(repeat_count, 'repeat')}, not {expected_count}"


def _create_asset_store(source: SampleSource) -> AssetStore:
    return AssetStore(source.path, source.is_offline, Progress(sys.stderr))


def read_jsonl_records(path: Path) -> Iterator[Record]:
    """Yield the records of the JSON Lines file at `path`, with normalized field names."""
    for line_number, fields in parse_json_lines(path, read_text(path, limits.DATA_FILE)):
        yield line_number, {normalize_field_name(key): value for key, value in fields.items()}


def make_crash_score(error: WorkerCrashedError) -> Score:
    """Return the score of an attempt on which the worker failed with `error`."""
    return Score(0.0, {_SCORER_FAILURE_KEY: str(error)})
