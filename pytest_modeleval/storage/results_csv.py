"""Write results.csv, and parse ours or another harness's, also after a spreadsheet has saved it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pytest_modeleval.analysis.intervals import compute_wilson_interval
from pytest_modeleval.core import limits
from pytest_modeleval.core.csv_reader import CsvReader
from pytest_modeleval.core.errors import InputError, validate_record
from pytest_modeleval.core.formatting import escape_control_characters, format_count
from pytest_modeleval.core.model_names import is_cloud_tag
from pytest_modeleval.core.results import CLOUD_HOST, COLUMNS, DATE_FORMAT, Result
from pytest_modeleval.core.validation import validate_path_component
from pytest_modeleval.storage.extras import validate_extras

_REQUIRED_COLUMNS = ("model_tag", "task", "mode", "n_samples", "accuracy")
_TIMING_COLUMNS = tuple(name for name in COLUMNS if name.startswith(("ttft", "tps", "e2e")))
_MEMORY_COLUMNS = tuple(name for name in COLUMNS if name.endswith("_mb"))
_FRACTION_COLUMNS = ("accuracy", "accuracy_low", "accuracy_high")
_NUMERIC_COLUMNS = ("n_samples", "n_unusable", *_FRACTION_COLUMNS, *_TIMING_COLUMNS, *_MEMORY_COLUMNS)
_FORMULA_PATTERN = re.compile(r"\s*[=+@-]")
_RESULT_ADAPTER = TypeAdapter(Result)


def format_csv_line(values: Iterable[object]) -> str:
    """Return `values` as one CSV record, escaped so that a spreadsheet evaluates none of them."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_escape_value, values))
    return line.getvalue()


def format_csv_row(result: Result) -> str:
    """Return the record of results.csv for `result`."""
    return format_csv_line(getattr(result, column) for column in COLUMNS)


def _escape_value(value: object) -> object:
    """Escape control characters, and prefix an apostrophe to text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    prefix = "'" if _FORMULA_PATTERN.match(value) else ""
    return prefix + escape_control_characters(value)


def _unescape_formula(text: str) -> str:
    return text[1:] if text[0] == "'" and _FORMULA_PATTERN.match(text, 1) else text


def parse_rows(path: Path, text: str) -> list[Result]:
    """Return the results in the CSV `text`, without samples. Errors name `path`."""
    records = list(_parse_records(path, text))
    # A fraction has no thousands separator, so the fractions show the file's decimal mark.
    fractions = "".join(values.get(name, "") for _, values in records for name in _FRACTION_COLUMNS)
    decimal_mark = next((mark for mark in ",." if mark in fractions), None)
    return [_parse_result(path, line_number, values, decimal_mark) for line_number, values in records]


def _parse_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number of each row below the header, and its non-empty values by column."""
    reader = CsvReader(path, text, COLUMNS)
    if "model_tag" not in reader.header or len(reader.header) < 2:
        raise InputError(path, None, f"is not a results CSV: no row names the columns {', '.join(_REQUIRED_COLUMNS)}")
    for name in _REQUIRED_COLUMNS:
        if name not in reader.header:
            raise InputError(path, reader.header_line, f"must have the column {name} once")
    for line_number, values in reader:
        yield line_number, {name: _unescape_formula(value) for name, value in values.items() if value}


def _parse_result(path: Path, line_number: int, values: dict[str, str], decimal_mark: str | None) -> Result:
    try:
        fields = _parse_fields(values, decimal_mark)
        extras = _parse_extras(values.get("extras_json", "{}"))
    except ValueError as error:
        raise InputError(path, line_number, str(error)) from None
    is_native = "data_hash" in extras or ("status" in values and "accuracy" not in values)
    if not is_native:
        fields, extras = _convert_third_party_fields(fields), _convert_third_party_extras(extras)
        fields["extras_json"] = json.dumps(extras)
    result = validate_record(_RESULT_ADAPTER, fields, path, line_number)
    validate_extras(extras, path, line_number, "extras_json")
    if result.accuracy is None:
        status = result.status if result.status == "skipped" else "error"
        return replace(result, status=status, error=result.error or "the row has no accuracy")
    if not result.n_samples:
        raise InputError(path, line_number, "has an accuracy, and no n_samples")
    if result.accuracy_low is None or result.accuracy_high is None:
        low, high = compute_wilson_interval(result.accuracy, result.n_samples)
        return replace(result, accuracy_low=low, accuracy_high=high)
    return result


def _parse_fields(values: dict[str, str], decimal_mark: str | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"language": "en", "run_date": "", **values}
    for name in ("task", "mode", "language"):  # they become parts of file names
        validate_path_component(fields.get(name, ""))
    fields |= {name: _parse_number(name, values[name], decimal_mark) for name in _NUMERIC_COLUMNS if name in values}
    fields |= {name: values[name].lower() for name in ("task", "mode", "status") if name in values}
    if "run_date" in values:
        fields["run_date"] = _normalize_date(values["run_date"])
    return fields


def _parse_number(column: str, text: str, decimal_mark: str | None) -> float:
    """Parse `text`. Thousands separators need a known `decimal_mark`, since 1,234 is ambiguous without one."""
    if decimal_mark and column not in _FRACTION_COLUMNS:
        thousands_separator = "." if decimal_mark == "," else ","
        grouped_digits = rf"[1-9]\d{{0,2}}([\s{thousands_separator}]\d{{3}})+"
        text = re.sub(rf"^{grouped_digits}(?=$|[{decimal_mark}])", lambda match: re.sub(r"\D", "", match[0]), text)
    decimal_mark = decimal_mark or "."
    if not re.fullmatch(rf"(\d+|\d*{re.escape(decimal_mark)}\d+)([eE][+-]?\d+)?", text):
        raise ValueError(f"{column}: {text!r} is not a plain number with {decimal_mark!r} as its decimal mark")
    value = float(text.replace(decimal_mark, "."))
    if column in _FRACTION_COLUMNS and value > 1:
        raise ValueError(f"{column}: {text!r} is not a fraction from 0 to 1")
    if value > limits.MAX_INTEGER:
        raise ValueError(f"{column}: {text!r} is larger than the limit of {limits.MAX_INTEGER}")
    return value


def _normalize_date(text: str) -> str:
    """Return the date `text` in DATE_FORMAT, which sorts chronologically."""
    try:
        date = datetime.fromisoformat(" ".join(text.upper().split()).removesuffix(" UTC"))
        return (date.astimezone(UTC) if date.tzinfo else date).strftime(DATE_FORMAT)
    except ValueError, OverflowError:
        raise ValueError(f"run_date: {text!r} is not a date such as 2026-05-10 15:22:11 UTC") from None


def _parse_extras(text: str) -> dict[str, Any]:
    try:
        return {**limits.parse_with_depth_limit(json.loads, text)}
    except limits.LimitExceededError as error:
        raise ValueError(f"extras_json: {error}") from None
    except ValueError, TypeError:
        raise ValueError("extras_json: expected a JSON object") from None


def _convert_third_party_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop unmeasured values: MemPalace's harness writes 0 for them, and the local GPU for a cloud model."""
    unmeasured = {name for name in (*_TIMING_COLUMNS, *_MEMORY_COLUMNS) if fields.get(name) == 0}
    if fields.get("error") or fields.get("n_samples") == 0:
        unmeasured.update(_NUMERIC_COLUMNS)
    if is_cloud_tag(fields.get("model_tag", "")):
        unmeasured.update((*_MEMORY_COLUMNS, "gpu"))
        fields = fields | {"host": CLOUD_HOST}
    return {name: value for name, value in fields.items() if name not in unmeasured}


def _convert_third_party_extras(extras: dict[str, Any]) -> dict[str, Any]:
    """Keep only the finite numbers in `extras`: no other value is known to have the same meaning as ours."""
    notes = []
    if isinstance(error_count := extras.get("error_count"), int) and error_count:
        notes.append(f"its accuracy leaves out {format_count(error_count, 'sample')} that failed")
    metrics = {name: value for name, value in extras.items() if isinstance(value, int | float) and abs(value) < inf}
    return metrics | {"foreign": True, "notes": notes}
