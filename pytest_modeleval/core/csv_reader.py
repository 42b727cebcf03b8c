"""Read CSV as spreadsheets save it: with any common separator, title rows, blank rows and any letter case."""

import csv
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.validation import normalize_field_name

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 20
_QUOTING_HINT = "quote text that contains a separator or a line break"


class CsvReader:
    """Reads the `columns` of the CSV `text`, and ignores all other columns. `path` is used in errors.

    The header line and the separator are the pair that yields the most names from `columns`.
    """

    def __init__(self, path: Path, text: str, columns: Collection[str]) -> None:
        self._path = path
        self._columns = columns
        self._lines = text.split("\n")
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        candidates = [
            (line_number, separator, _parse_header(line, separator))
            for line_number, line in enumerate(self._lines[:_MAX_HEADER_LINE], start=1)
            for separator in _SEPARATORS
        ]
        best_candidate = max(candidates, key=lambda candidate: self._score_header(candidate[2]))
        self.header_line, self.separator, self.header = best_candidate

    def _score_header(self, names: list[str]) -> tuple[int, bool]:
        return len(set(names) & set(self._columns)), len(names) > 1

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield the number of each row's first line, and the row's cells by column name."""
        header = self.header
        for name in self._columns:
            if header.count(name) > 1:
                cause = f"must have the column {name} once, but has it {header.count(name)} times; rename the others"
                raise InputError(self._path, self.header_line, cause)
        (_, header_cells), *rows = self._read_rows()
        rows = [(line_number, cells) for line_number, cells in rows if not self._is_repeated_header(cells)]
        # Every row may end with the same extra separators.
        shortest_row_length = min((len(cells) for _, cells in rows), default=0)
        max_cell_count = max(len(header_cells), shortest_row_length)
        # Of the columns that are read, a row may omit only the last one. Otherwise it is unclear which cell is missing.
        min_cell_count = max((index + 1 for index, name in enumerate(header[:-1]) if name in self._columns), default=0)
        for line_number, cells in rows:
            has_extra_text = "".join(cells[len(header) :]).strip()
            if has_extra_text or not min_cell_count <= len(cells) <= max_cell_count:
                cause = f"has {len(cells)} cells, and the header has {len(header)}; {_QUOTING_HINT}"
                raise InputError(self._path, line_number, cause)
            named_cells = zip(header, cells, strict=False)
            yield line_number, {name: cell.strip() for name, cell in named_cells if name in self._columns}

    def _is_repeated_header(self, cells: list[str]) -> bool:
        """Detect the header of a concatenated file. Test the first cell first, to avoid normalizing every cell."""
        return _normalize_name(cells[0]) in self.header[:1] and _normalize_names(cells) == self.header

    def _read_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the header row and each later row that is not blank, with the number of its first line."""
        lines = (line + "\n" for line in self._lines[self.header_line - 1 :])
        reader = csv.reader(lines, delimiter=self.separator, strict=True, skipinitialspace=True)
        line_number = self.header_line
        try:
            for cells in reader:
                if line_number == self.header_line or "".join(cells).strip():
                    yield line_number, cells
                line_number = self.header_line + reader.line_num
        except csv.Error as error:
            cause = f'is not valid CSV: {error}; close each quoted cell, and write a quote inside one as ""'
            raise InputError(self._path, line_number, cause) from None


def _parse_header(line: str, separator: str) -> list[str]:
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return _normalize_names(next(reader, []))


def _normalize_name(cell: str) -> str:
    return normalize_field_name(cell.lstrip("\ufeff"))


def _normalize_names(cells: list[str]) -> list[str]:
    """Return `cells` as column names, without trailing empty names."""
    names = list(map(_normalize_name, cells))
    while names and not names[-1]:
        names.pop()
    return names
