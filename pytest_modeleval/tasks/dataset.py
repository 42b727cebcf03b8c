"""Find the dataset files in a task's directory, and join their rows by id into samples."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_modeleval.core import limits
from pytest_modeleval.core.csv_reader import CsvReader
from pytest_modeleval.core.errors import FieldError, InputError
from pytest_modeleval.core.files import parse_json_lines, read_text
from pytest_modeleval.core.redaction import REDACTED_MESSAGE
from pytest_modeleval.core.validation import ENGLISH, LANGUAGE_CODE_PATTERN, normalize_field_name
from pytest_modeleval.scorers.base import ScoringContext
from pytest_modeleval.tasks.base import Sample, Task, normalize_sample_id

_CSV_SUFFIXES = (".csv", ".tsv")
_MAX_QUOTED_HEADER_CHARACTERS = 200


@dataclass(frozen=True)
class _Record:
    """An unvalidated row of a JSONL or CSV file, with its location."""

    path: Path
    line_number: int
    fields: dict[str, Any]
    #: All column names of the file, if it is a CSV file.
    header: Collection[str] = ()
    is_semicolon_separated: bool = False

    @property
    def id(self) -> str | None:
        return normalize_sample_id(self.fields.get("id"))

    @property
    def field_names(self) -> Collection[str]:
        return self.header or self.fields

    def make_error(self, cause: str) -> InputError:
        return InputError(self.path, self.line_number, cause)


type _RecordsById = dict[str | None, _Record]


def get_packaged_datasets_directory() -> Path:
    """Return the directory of the datasets that ship with the package, in a wheel or in a source checkout."""
    package_directory = Path(__file__).parents[1]
    wheel_directory = package_directory / "_datasets"
    return wheel_directory if wheel_directory.is_dir() else package_directory.parent / "datasets"


def find_languages(directory: Path, default_language: str = ENGLISH) -> dict[str, Path]:
    """Return the dataset files in `directory` by language, English first.

    A file whose name has no language code is in `default_language`.
    """
    paths = {
        ENGLISH if str(language).lower() == ENGLISH else str(language): path
        for language, path in _find_files(directory, "dataset", default_language).items()
    }
    languages = sorted(paths, key=lambda language: (language != ENGLISH, language.lower()))
    return {language: paths[language] for language in languages}


def _find_files(directory: Path, stem: str, default_language: str | None = None) -> dict[str | None, Path]:
    """Return the files `<stem>[.<language>].<jsonl|csv|tsv>` in `directory` by language, or `default_language`."""
    files: dict[str | None, tuple[str | None, Path]] = {}  # by lower-case language
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() not in (".jsonl", *_CSV_SUFFIXES):
            continue
        if misnamed := re.fullmatch(rf"(?i){stem}[_-]([a-z]{{2}}(-[a-z]{{2}})?)", path.stem):
            expected_name = f"{stem}.{misnamed[1]}{path.suffix}"
            raise InputError(path, None, f"would be ignored under this name; name it {expected_name}")
        file_stem, dot, code = path.stem.partition(".")
        if file_stem.lower() != stem:
            continue
        language = code if dot else default_language
        if language is not None and not LANGUAGE_CODE_PATTERN.fullmatch(language):
            raise InputError(path, None, f"{language!r} is not a language code such as de or pt-BR; rename the file")
        _, first_path = files.setdefault(language and language.lower(), (language, path))
        if first_path != path:
            raise InputError(path, None, f"has the same language as {first_path.name}; remove or rename one")
    return dict(files.values())


def load_samples(task: Task[Any], path: Path, language: str) -> list[Sample]:
    """Read the samples of `task` from the dataset file `path`, joined with the files that `task.joins` names.

    Raise `InputError` for the first invalid row.
    """
    stems = dict.fromkeys(task.joins.values())
    joined_files = {stem: _read_joined_files(task, path.parent, stem, language) for stem in stems}
    columns = task.columns
    samples: dict[str, Sample] = {}
    line_numbers: dict[str, int] = {}
    for record in _read_records(path, columns, task):
        if not samples and (cause := task.find_unfilled_placeholder(record.field_names)):
            raise record.make_error(cause)
        # The record that each field comes from, so that an error names the correct file.
        sources = dict.fromkeys(columns, record)
        for field, stem in task.joins.items():
            sources[field] = next((file[record.id] for file in joined_files[stem] if record.id in file), record)
        sample = _build_sample(task, record, sources, language)
        if sample.id in samples:
            raise _make_duplicate_error(record, line_numbers[sample.id])
        samples[sample.id] = sample
        line_numbers[sample.id] = record.line_number
    if not samples:
        raise InputError(path, None, "contains no samples; add at least one row")
    for files in joined_files.values():
        if not files or not files[0]:
            continue
        first_record = next(iter(files[0].values()))
        is_for_this_language = language == task.language or "." in first_record.path.stem
        # Otherwise the labels in the dataset file would silently be used instead.
        if is_for_this_language and files[0].keys().isdisjoint(samples):
            raise first_record.make_error(f"no id in this file matches a sample in {path.name}; use the same ids")
    return list(samples.values())


def _build_sample(task: Task[Any], record: _Record, sources: Mapping[str, _Record], language: str) -> Sample:
    """Validate the dataset row `record`, taking each field from its record in `sources`."""
    for field, source in sources.items():
        if field not in source.fields:
            joined_stem = task.joins.get(field) if source is record else None
            raise _make_missing_field_error(task, source, field, joined_stem)
    context = ScoringContext(
        language=language,
        is_semicolon_separated=any(source.is_semicolon_separated for source in sources.values()),
        fields={field: source.fields[field] for field, source in sources.items()},
    )
    try:
        row = task.read_row(context)
    except FieldError as error:
        cause = f"{error.field or 'the row'} is invalid; {REDACTED_MESSAGE}" if task.private else str(error)
        raise sources.get(error.field, record).make_error(cause) from None
    return Sample.from_row(row, record.id)


def _make_missing_field_error(task: Task[Any], record: _Record, field: str, joined_stem: str | None) -> InputError:
    """Return the error for `field` missing from `record`. `joined_stem` names the other file that could supply it."""
    cause = f"{field!r} is missing"
    if joined_stem and record.id:
        cause += f", and {joined_stem}.jsonl has no row with id {record.id!r}"
    if not task.private:  # the row that was taken as the header may be a private sample
        other_fields = ", ".join(name for name in record.field_names if name not in ("", field))
        cause += f"; the row has {other_fields or 'no fields'}"
    return record.make_error(cause + task.get_missing_field_hint(field))


def _make_duplicate_error(record: _Record, first_line_number: int) -> InputError:
    if record.id:
        return record.make_error(f"id {record.id!r} appears twice, first on line {first_line_number}; use unique ids")
    return record.make_error(f"this row duplicates line {first_line_number}; delete one, or give each an `id`")


def _read_joined_files(task: Task[Any], directory: Path, stem: str, language: str) -> list[_RecordsById]:
    """Read the files named `stem` in order of precedence: the one for `language`, then the one for all languages."""
    paths = {code and code.lower(): path for code, path in _find_files(directory, stem).items()}
    if language != task.language and language.lower() not in paths:
        # If a misnamed file was meant for this language, the shared file would give a wrong score.
        dataset_languages = map(str.lower, find_languages(directory, task.language))
        if unmatched_languages := paths.keys() - {None, *dataset_languages}:
            code = min(unmatched_languages, key=str)
            raise InputError(paths[code], None, f"there is no dataset.{code}.jsonl; rename this file or remove it")
    return [_index_records(paths[code], task) for code in (language.lower(), None) if code in paths]


def _index_records(path: Path, task: Task[Any]) -> _RecordsById:
    records: _RecordsById = {}
    for record in _read_records(path, task.joins, task):
        if record.id is None:
            raise record.make_error("'id' is missing; add the id of the sample that this row belongs to")
        if record.id in records:
            raise _make_duplicate_error(record, records[record.id].line_number)
        records[record.id] = record
    return records


def _read_records(path: Path, columns: Collection[str], task: Task[Any]) -> Iterator[_Record]:
    """Yield the rows of `path`. Of a CSV file, read only `id` and `columns`."""
    text = read_text(path, limits.DATA_FILE)
    if path.suffix.lower() not in _CSV_SUFFIXES:
        rows = parse_json_lines(path, text, object_pairs_hook=_reject_duplicate_keys, parse_constant=_parse_as_missing)
        for line_number, fields in rows:
            yield _Record(path, line_number, {normalize_field_name(key): value for key, value in fields.items()})
        return
    reader = CsvReader(path, text, {"id", *columns})
    if text.strip() and {"id", *columns}.isdisjoint(reader.header):
        cause = f"has no header row that names the columns {', '.join(columns)}, which the task reads; add one"
        if not task.private:
            cause += f". This row has {', '.join(reader.header)[:_MAX_QUOTED_HEADER_CHARACTERS]}"
        raise InputError(path, reader.header_line, cause)
    for line_number, cells in reader:
        yield _Record(path, line_number, cells, reader.header, is_semicolon_separated=reader.separator == ";")


def _parse_as_missing(constant: str) -> None:
    """Read NaN and Infinity as null. `json.dumps` writes a data frame's missing value as NaN."""


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object from `pairs`. By default, `json` silently keeps only the last value of a duplicate key."""
    seen_names = set()
    for key, _ in pairs:
        name = normalize_field_name(key)
        if name in seen_names:
            raise ValueError(f"{name!r} is given twice; remove or rename one")
        seen_names.add(name)
    return dict(pairs)
