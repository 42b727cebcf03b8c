"""The predictions file that `output_path` in a config.toml names."""

import json
from collections.abc import Sequence
from pathlib import Path

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import format_json_lines, write_file_atomically
from pytest_modeleval.core.results import Result
from pytest_modeleval.core.validation import ErrorFactory
from pytest_modeleval.storage.run_directory import SAMPLES_FILE

_PROTECTED_SUFFIXES = (".py", ".toml", ".ini", ".yaml", ".yml")


class PredictionWriter:
    """Writes the predictions of a measured cell to `output_path`, if that is set, and reports the F1 score."""

    def __init__(self, output_path: Path | None) -> None:
        self._output_path = output_path
        self.summary_lines: list[str] = []

    def handle_result(self, result: Result) -> None:
        """Write the predictions of `result`. A cell without an accuracy leaves the existing file unchanged."""
        if result.accuracy is None:
            return
        self.summary_lines = [f"F1 score: {result.typed_extras.f1}"]
        if not self._output_path:
            return
        rows = ({"pred": attempt.reply, "answers": json.loads(str(attempt.expected))} for attempt in result.samples)
        try:
            self._output_path.parent.mkdir(parents=True, exist_ok=True)
            write_file_atomically(self._output_path, format_json_lines(rows))
        except OSError as error:
            message = f"output_path was not written: {error.strerror}. The replies are in {SAMPLES_FILE}."
            raise RunError(message) from None
        self.summary_lines.insert(0, f"Predictions: {self._output_path}")


def validate_output_path(path: Path, input_paths: Sequence[Path], make_error: ErrorFactory) -> None:
    """Raise if `path` cannot be a file, or would overwrite one of `input_paths` or a source or configuration file."""
    location = ("eval", "output_path")
    if path.exists():
        hint = "which would be overwritten; name another file"
        for input_path in input_paths:
            if input_path.exists() and path.samefile(input_path):
                raise make_error(location, f"output_path: is the input {input_path.name}, {hint}")
        if path.suffix.lower() in _PROTECTED_SUFFIXES:
            raise make_error(location, f"output_path: {path.name} is a source or configuration file, {hint}")
    existing_parent = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not existing_parent.is_dir():
        raise make_error(location, f"output_path: {path} cannot be a file")
