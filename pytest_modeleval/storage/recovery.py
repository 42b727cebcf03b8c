"""Recover the directory of an interrupted run: keep its finished cells and drop everything else."""

import codecs
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.files import read_text, write_file_atomically
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import Result
from pytest_modeleval.storage.baseline import get_cell_path
from pytest_modeleval.storage.reader import attach_samples, read_complete_records
from pytest_modeleval.storage.results_csv import parse_rows
from pytest_modeleval.storage.run_directory import (
    HEADER,
    HEADER_MISMATCH_MESSAGE,
    RESULTS_FILE,
    RunDirectory,
    RunMetadata,
)
from pytest_modeleval.system.locks import lock_output_path, remove_temporary_files, translate_write_errors


class InterruptedRun:
    """The finished cells in `directory`, whose run.json is `run`. Only `reopen` modifies files."""

    def __init__(self, directory: Path, run: RunMetadata) -> None:
        self._directory = directory
        self._run = run
        path = directory / RESULTS_FILE
        # run.json is written first, so results.csv of a killed run may be absent.
        records = list(read_complete_records(path)) if path.exists() or run.finished else []
        header, *records = records or [HEADER]
        rows = parse_rows(path, header + "".join(records))
        if header != HEADER or len(rows) != len(records):
            raise InputError(path, None, "was edited, so the run cannot be resumed")
        #: Each row with its CSV text.
        self._records = list(zip(rows, records, strict=True))
        finished_rows = list(filter(self._is_finished, rows))
        #: The rows that a resumed run keeps, with their samples.
        self.finished = attach_samples(finished_rows, directory, is_finished=False) if finished_rows else []

    def _is_finished(self, row: Result) -> bool:
        options = self._run.options
        if options.get("update_baseline") and options.get("baseline"):
            path = get_cell_path(Path(options["baseline"]), row.key)
            return path.is_file() and compute_hash(read_text(path)) == row.typed_extras.entry_hash
        return row.accuracy is not None

    def reopen(self, run_directory: RunDirectory) -> None:
        """Keep only the finished rows in `run_directory` and its extra CSVs. A kill at any step leaves it resumable."""
        finished_keys = {row.key for row in self.finished}
        finished_records = [record for row, record in self._records if row.key in finished_keys]
        records_by_path: dict[Path, list[str]] = defaultdict(list)
        for row, record in self._records:
            if path := run_directory.get_extra_csv_path(row):
                records_by_path[path].append(record)
        for path, records in records_by_path.items():
            with lock_output_path(path):
                _repair_extra_csv(path, records, set(finished_records))
        with translate_write_errors(self._directory):
            run_directory.mark_unfinished()
            run_directory.write_rows(finished_records, self.finished)


def _repair_extra_csv(path: Path, run_records: Sequence[str], finished_records: Collection[str]) -> None:
    """Make the CSV at `path` contain those of `run_records` that are in `finished_records`. Other runs' rows stay."""
    records: list[str] = []
    if path.exists():
        records = list(read_complete_records(path))
        tail = path.read_bytes().removeprefix(codecs.BOM_UTF8).removeprefix("".join(records).encode())
        is_truncated_record = any(record.encode().startswith(tail) for record in (HEADER, *run_records))
        if not is_truncated_record:
            records.append(tail.decode(errors="replace") + "\n")  # another run's row, which lacks only its line break
    records = records or [HEADER]
    if records[0].strip() != HEADER.strip():
        raise InputError(path, 1, HEADER_MISMATCH_MESSAGE)
    existing_records = {record.strip() for record in records}
    dropped_records = {record.strip() for record in run_records if record not in finished_records}
    records += [record for record in run_records if record.strip() not in existing_records]
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_temporary_files(path)
    write_file_atomically(path, "".join(record for record in records if record.strip() not in dropped_records))
