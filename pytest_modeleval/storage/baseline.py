"""Read and write a baseline directory: one sorted JSON Lines file per cell, identical whenever the replies are."""

import contextlib
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pytest_modeleval.analysis import provenance
from pytest_modeleval.analysis.metrics import estimate_accuracy
from pytest_modeleval.core.errors import InputError, require_format_version, validate_record
from pytest_modeleval.core.files import format_json_lines, parse_json_lines, read_text, write_file_atomically
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import (
    CLOUD_HOST,
    COLUMNS,
    KEY_COLUMNS,
    Attempt,
    CellKey,
    Result,
    compute_sample_scores,
)
from pytest_modeleval.storage.extras import validate_extras
from pytest_modeleval.system.locks import lock_output_path, remove_temporary_files

FORMAT_VERSION = 1
_ATTEMPT_FIELDS = ("id", "repeat", "score", "outcome", "reply", "hash", "prompt_hash")
_ATTEMPT_ADAPTER = TypeAdapter(Attempt)
_RESULT_ADAPTER = TypeAdapter(Result)
_RESTORE_HINT = "restore the file from version control, or delete it and record the cell again"


def get_cell_path(directory: Path, key: CellKey) -> Path:
    """Return the path of the file for the cell `key` in the baseline `directory`."""
    # Windows allows neither : nor / in a file name, and a model's name contains neither @ nor ~.
    return directory / key[0].replace(":", "@").replace("/", "~") / f"{'.'.join(key[1:])}.jsonl"


def format_cell(result: Result) -> str:
    """Return the baseline file for `result`: a header line, then one line per attempt."""
    header = {
        "format_version": FORMAT_VERSION,
        **dict(zip(KEY_COLUMNS, result.key, strict=True)),
        **_compute_totals(result.samples, result.metric),
        "vram_resident_mb": result.vram_resident_mb,
        **provenance.describe_provenance(result),
    }
    attempts = sorted(result.samples, key=lambda attempt: attempt.key)
    records = [{name: getattr(attempt, name) for name in _ATTEMPT_FIELDS} for attempt in attempts]
    return format_json_lines([header, *records])


def write_cell(directory: Path, key: CellKey, text: str) -> None:
    """Store `text`, the output of `format_cell`, as the cell `key` of the baseline `directory`."""
    path = get_cell_path(directory, key)
    with lock_output_path(directory):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_temporary_files(path)
        write_file_atomically(path, text)


def remove_cell(directory: Path, key: CellKey) -> None:
    """Delete the cell `key` from the baseline `directory`, and its model's directory if that is then empty."""
    path = get_cell_path(directory, key)
    with lock_output_path(directory):
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the model has other cells
            path.parent.rmdir()


def read_cells(directory: Path) -> list[Result]:
    """Return every cell of the baseline `directory`. Raise InputError if a file is invalid or misplaced."""
    results = []
    for path in sorted(directory.glob("*/[!.]*.*.*.jsonl")):
        result = _read_cell(path)
        expected_path = get_cell_path(directory, result.key)
        if path != expected_path:
            raise InputError(path, 1, f"holds the cell {result.cell_id}, whose file is {expected_path}")
        results.append(result)
    return results


def _read_cell(path: Path) -> Result:
    try:
        lines = list(parse_json_lines(path, read_text(path)))
    except InputError as error:
        raise InputError(path, error.line, f"{error.cause}; {_RESTORE_HINT}") from None
    if len(lines) < 2:
        raise InputError(path, None, f"holds no samples; {_RESTORE_HINT}")
    (header_line_number, header), *attempt_lines = lines
    require_format_version(header.pop("format_version", None), FORMAT_VERSION, path)
    extras = {name: value for name, value in header.items() if name not in COLUMNS}
    validate_extras(extras, path, header_line_number)
    metric = extras.get("metric")
    is_cloud = extras.get("accelerator") == CLOUD_HOST
    attempts = tuple(
        validate_record(_ATTEMPT_ADAPTER, fields | {"isolated": not is_cloud}, path, line_number)
        for line_number, fields in attempt_lines
    )
    # Otherwise a deleted line would look like a sample that was added to the dataset later.
    if any(header.get(name) != total for name, total in _compute_totals(attempts, metric).items()):
        raise InputError(path, None, f"was edited: its samples do not match the totals in line 1; {_RESTORE_HINT}")
    _, low, high = estimate_accuracy(list(compute_sample_scores(attempts).values()), metric)
    # A run's hashes depend on the dataset's order, which a baseline does not store. These never equal a run's.
    extras["data_hash"] = compute_hash(["sorted", *sorted({(attempt.id, attempt.hash) for attempt in attempts})])
    extras["prompt_hash"] = compute_hash(["sorted", *sorted({str(attempt.prompt_hash) for attempt in attempts})])
    fields = {
        **{name: value for name, value in header.items() if name in COLUMNS},
        "extras_json": json.dumps(extras),
        "host": CLOUD_HOST if is_cloud else None,
        "run_date": "",
        "accuracy_low": low,
        "accuracy_high": high,
        "samples": attempts,
    }
    return validate_record(_RESULT_ADAPTER, fields, path, header_line_number)


def _compute_totals(attempts: tuple[Attempt, ...], metric: str | None) -> dict[str, Any]:
    scores = compute_sample_scores(attempts)
    return {
        "accuracy": round(estimate_accuracy(list(scores.values()), metric)[0], 6),
        "n_samples": len(scores),
        "n_attempts": len({attempt.key for attempt in attempts}),
    }
