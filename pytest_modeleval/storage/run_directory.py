"""Write the files of a run directory, incrementally as each cell finishes."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import InputError, require_format_version, validate_record
from pytest_modeleval.core.files import format_json_lines, get_cache_directory, read_text, write_file_atomically
from pytest_modeleval.core.results import COLUMNS, KEY_COLUMNS, Result
from pytest_modeleval.storage.results_csv import format_csv_line, format_csv_row, parse_rows
from pytest_modeleval.system.host import describe_host
from pytest_modeleval.system.locks import append_atomically, lock_output_path, remove_temporary_files, try_acquire_lock

FORMAT_VERSION = 1
RESULTS_FILE = "results.csv"
SAMPLES_FILE = "samples.jsonl"
RUN_FILE = "run.json"
REPORT_FILE = "report.html"
SUMMARY_FILE = "summary.md"
_ALL_FILES = (RESULTS_FILE, SAMPLES_FILE, RUN_FILE, REPORT_FILE, SUMMARY_FILE)
HEADER = format_csv_line(COLUMNS)
HEADER_MISMATCH_MESSAGE = "has other columns than results.csv, so no row was added"


class RunLevelFailure(BaseModel):
    """A failure of the run that belongs to no cell."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    text: str
    fix_command: Annotated[str | None, Field(alias="mend")] = None


class Selection(BaseModel):
    """The pytest arguments that select tests."""

    #: Paths and node ids, relative to the project's root.
    paths: list[str]
    #: -m, -k and similar options, as command-line arguments.
    filters: list[str]

    def to_arguments(self) -> list[str]:
        """Return the selection as command-line arguments."""
        return [*self.paths, *self.filters]


class Inputs(BaseModel):
    """The inputs, other than the options, that must be unchanged for a run to be resumed."""

    selection: Selection
    #: A hash of each section of candidates.yaml.
    models: dict[str, str]
    #: A hash of the selected cells' names.
    cells: str


class RunMetadata(BaseModel):
    """The content of run.json."""

    format_version: int
    modeleval_version: str
    run_id: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    started: str
    finished: str | None = None
    exit_status: int | None = None
    faults: list[RunLevelFailure] = []
    options: dict[str, Any]
    inputs: Inputs | None = None
    #: The machine on which the run was started.
    host: dict[str, Any]
    #: Other machines on which its workers ran, or on which it was resumed.
    other_hosts: list[dict[str, Any]] = []


def read_run(directory: Path) -> RunMetadata:
    """Read run.json in `directory`. Raise InputError if it is invalid or has a newer format."""
    path = directory / RUN_FILE
    try:
        fields = {**json.loads(read_text(path))}
    except ValueError, TypeError:
        raise InputError(path, None, "is not a JSON object") from None
    require_format_version(fields.get("format_version"), FORMAT_VERSION, path)
    return validate_record(TypeAdapter(RunMetadata), fields, path, None)


def lock_run(run_id: str, directory: Path) -> Callable[[], None]:
    """Lock the run `run_id` until the returned function is called or this process exits. Errors name `directory`."""
    lock_stack = contextlib.ExitStack()
    if not try_acquire_lock(get_cache_directory("runs") / run_id, lock_stack):
        raise InputError(directory, None, "this run is still in progress; wait for it, or stop it first")
    return lock_stack.close


def format_sample_lines(result: Result) -> Iterator[str]:
    """Return the lines of samples.jsonl for `result`."""
    key_fields = dict(zip(KEY_COLUMNS, result.key, strict=True))
    return (format_json_lines([key_fields | attempt.as_dict()]) for attempt in result.samples)


class RunDirectory:
    """The writer of the run directory at `path`, whose run.json is `run`."""

    def __init__(self, path: Path, run: RunMetadata) -> None:
        self.path = path
        self._run = run

    @classmethod
    def create(cls, settings: Settings, results_directory: Path, inputs: Inputs | None = None) -> RunDirectory:
        """Create an empty run at `settings.output`, or else in a new subdirectory of `results_directory`."""
        started = datetime.now(UTC)
        run = RunMetadata(
            format_version=FORMAT_VERSION,
            modeleval_version=version("pytest-modeleval"),
            run_id=settings.run_id,
            started=started.isoformat(timespec="seconds"),
            options=settings.model_dump(mode="json"),
            inputs=inputs,
            host={**describe_host(), "server_versions": {}},
        )
        if settings.csv:
            _read_extra_csv(settings.csv)  # reject a wrong header now, not hours into the run
        with lock_output_path(settings.output or results_directory, "; fix that, or set --modeleval-output"):
            if settings.output:
                run_directory = cls(_create_output_directory(settings.output), run)
            else:
                run_directory = cls(create_unique_directory(results_directory, started), run)
            try:
                run_directory._write_metadata()
                run_directory.write_rows([], [])
            except OSError:
                for name in _ALL_FILES:  # so that the same command works once there is disk space
                    (run_directory.path / name).unlink(missing_ok=True)
                raise
        return run_directory

    def write_rows(self, records: Sequence[str], results: Sequence[Result]) -> None:
        """Replace the stored rows by a subset of them: the CSV `records`, and the samples of their `results`."""
        # results.csv first: after a kill at any step, every row on disk has its samples.
        (self.path / SAMPLES_FILE).touch()
        write_file_atomically(self.path / RESULTS_FILE, HEADER + "".join(records))
        write_file_atomically(self.path / SAMPLES_FILE, "".join([*format_sample_lines(result) for result in results]))

    def add_result(self, result: Result, host: Mapping[str, Any] | None = None) -> None:
        """Append `result`. `host` describes the machine whose process produced it; the default is the run's host."""
        # The row last: after a kill, every row on disk has its host and its samples.
        self._record_host(host or self._run.host, result)
        append_atomically(self.path / SAMPLES_FILE, format_sample_lines(result))
        append_atomically(self.path / RESULTS_FILE, [format_csv_row(result)])

    def _record_host(self, host: Mapping[str, Any], result: Result) -> None:
        """Add `host`, and the server version of `result`, to run.json if they are new."""
        entries = self._run.host, *self._run.other_hosts
        host_entry = next((entry for entry in entries if entry["name"] == host["name"]), None)
        if host_entry is None:
            host_entry = {**host, "server_versions": {}}
            self._run.other_hosts.append(host_entry)
            self._write_metadata()
        if result.server_version:
            versions = host_entry["server_versions"].setdefault(result.backend, [])
            if result.server_version not in versions:
                versions.append(result.server_version)
                self._write_metadata()

    def get_extra_csv_path(self, result: Result) -> Path | None:
        """Return the file that `--modeleval-csv` names for `result`, or None without that option."""
        template = self._run.options.get("csv")
        if template is None:
            return None
        values = {"language": result.language, "date": self._run.started[:10], "host": self._run.host["name"]}
        for placeholder, value in values.items():
            template = template.replace(f"{{{placeholder}}}", value)
        return Path(template)

    def add_to_extra_csv(self, result: Result) -> None:
        """Append `result` to the `--modeleval-csv` file, if that option is set."""
        if not (path := self.get_extra_csv_path(result)):
            return
        with lock_output_path(path):
            existing_text = _read_extra_csv(path)
            prefix = "" if existing_text else HEADER
            if existing_text and not existing_text.endswith("\n"):
                parse_rows(path, existing_text)  # reject a row truncated inside quotes, which would absorb the new row
                prefix = "\n"
            path.parent.mkdir(parents=True, exist_ok=True)
            append_atomically(path, [prefix + format_csv_row(result)])

    def mark_unfinished(self) -> None:
        """Reset run.json for a resumed run, and delete the reports, whose verdict may no longer be valid."""
        for name in _ALL_FILES:
            remove_temporary_files(self.path / name)
        for name in (REPORT_FILE, SUMMARY_FILE):
            (self.path / name).unlink(missing_ok=True)
        self._run.finished, self._run.exit_status, self._run.faults = None, None, []
        self._write_metadata()

    def build_finished_metadata(self, exit_status: int, failures: Sequence[RunLevelFailure]) -> RunMetadata:
        """Return the metadata that `finish` would write for `exit_status` and `failures`."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return self._run.model_copy(update={"finished": now, "exit_status": exit_status, "faults": list(failures)})

    def finish(self, exit_status: int, failures: Sequence[RunLevelFailure]) -> None:
        """Record the end time, `exit_status` and `failures` in run.json."""
        self._run = self.build_finished_metadata(exit_status, failures)
        self._write_metadata()

    def _write_metadata(self) -> None:
        write_file_atomically(self.path / RUN_FILE, json.dumps(self._run.model_dump(), indent=2) + "\n")


def _read_extra_csv(path: Path) -> str:
    """Return the text at `path`, or "" if there is no file. Raise InputError if its header is not ours."""
    text = read_text(path) if path.exists() else ""
    if text and text.partition("\n")[0] != HEADER.strip():
        raise InputError(path, 1, HEADER_MISMATCH_MESSAGE)
    return text


def _create_output_directory(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    for name in _ALL_FILES:
        if (path / name).exists():
            raise InputError(path, None, f"already contains {name}; give --modeleval-output a new directory")
    return path


def create_unique_directory(parent: Path, started: datetime, prefix: str = "") -> Path:
    """Create a new directory in `parent`, named `prefix` plus the time `started`, and numbered if that name exists."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        suffix = f"_{number}" if number > 1 else ""
        path = parent / f"{prefix}{started:%Y-%m-%d_%H%M%S}{suffix}"
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
