"""Read results from a run directory, a baseline directory or a CSV, and merge several sources."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError, validate_record
from pytest_modeleval.core.files import parse_json_lines, read_lines, read_text
from pytest_modeleval.core.results import KEY_COLUMNS, Attempt, CellKey, Result
from pytest_modeleval.storage import baseline
from pytest_modeleval.storage.results_csv import parse_rows
from pytest_modeleval.storage.run_directory import RESULTS_FILE, SAMPLES_FILE, RunMetadata, read_run

type SourceKind = Literal["run", "baseline", "csv"]

_ATTEMPT_ADAPTER = TypeAdapter(Attempt)
# These fields repeat for every model, so interning them saves memory.
_INTERNED_FIELDS = ("id", "hash", "input", "expected", "prompt_hash")


@dataclass(frozen=True)
class StoredResults:
    """The results that were read from one path."""

    path: Path
    rows: list[Result]
    #: Set only for a run directory.
    run: RunMetadata | None = None


@dataclass(frozen=True)
class MergedResults:
    """The results of several sources, with one row per cell."""

    rows: list[Result]
    #: The rows that were superseded by another row of the same cell.
    displaced: list[Result]


def detect_source_kind(path: Path) -> SourceKind:
    """Return which kind of source `path` is, or would be if it existed."""
    if path.is_file() or (path.suffix.lower() == ".csv" and not path.is_dir()):
        return "csv"
    return "run" if (path / RESULTS_FILE).exists() else "baseline"


def read_source(path: Path) -> StoredResults:
    """Read the results at `path`. Raise InputError if a file is invalid."""
    match detect_source_kind(path):
        case "baseline":
            return StoredResults(path, baseline.read_cells(path))
        case "run":
            return _read_run_directory(path)
        case "csv":
            return StoredResults(path, parse_rows(path, read_text(path, limits.DATA_FILE)))


def merge_sources(sources: Iterable[StoredResults]) -> MergedResults:
    """Keep for each cell the newest row with an accuracy, or else the newest row. In a tie, the later source wins."""
    all_rows = [*source.rows for source in sources]
    # Language codes are case-insensitive. The most common spelling is kept.
    language_counts = Counter(row.language for row in all_rows)
    spellings = {code.lower(): code for code, _ in reversed(language_counts.most_common())}
    rows_by_cell: dict[CellKey, list[Result]] = defaultdict(list)
    for row in all_rows:
        if (language := spellings[row.language.lower()]) != row.language:
            row = replace(row, language=language)
        rows_by_cell[row.key].append(row)
    for rows in rows_by_cell.values():
        rows.sort(key=lambda row: (row.accuracy is not None, row.run_date, bool(row.samples)))
    return MergedResults([rows[-1] for rows in rows_by_cell.values()], [*rows[:-1] for rows in rows_by_cell.values()])


def _read_run_directory(directory: Path) -> StoredResults:
    run = read_run(directory)
    path = directory / RESULTS_FILE
    rows = parse_rows(path, read_text(path) if run.finished else "".join(read_complete_records(path)))
    return StoredResults(directory, attach_samples(rows, directory, is_finished=bool(run.finished)), run)


def read_complete_records(path: Path) -> Iterator[str]:
    """Yield the text of each complete row of the possibly truncated CSV at `path`. A row can span several lines."""
    record = ""
    for line in read_lines(path, complete_only=True):
        record += line
        if record.count('"') % 2 == 0:
            yield record
            record = ""


def attach_samples(rows: Sequence[Result], directory: Path, *, is_finished: bool) -> list[Result]:
    """Return `rows` with their attempts from the run `directory`. Unless `is_finished`, ignore a truncated line."""
    path = directory / SAMPLES_FILE
    attempts = defaultdict(list)
    for line_number, fields in parse_json_lines(path, read_lines(path, complete_only=not is_finished)):
        key = tuple(str(fields.pop(name, "")) for name in KEY_COLUMNS)
        for name in _INTERNED_FIELDS:
            if isinstance(fields.get(name), str):
                fields[name] = sys.intern(fields[name])
        attempts[key].append(validate_record(_ATTEMPT_ADAPTER, fields, path, line_number))
    for row in rows:
        sample_count = len({attempt.id for attempt in attempts[row.key]})
        if row.accuracy is not None and sample_count != row.n_samples:
            raise InputError(path, None, f"has {sample_count} of the {row.n_samples} samples of {row.cell_id}")
    return [replace(row, samples=tuple(attempts[row.key])) for row in rows]
