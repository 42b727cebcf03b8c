"""The `modeleval` command."""

import argparse
import gc
import shlex
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from pytest_modeleval.cli.project_template import write_project
from pytest_modeleval.config.options import CRITERIA
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.errors import ConfigurationError, InputError, ModelevalError, make_option_error
from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.core.pytest_command import find_pytest_command
from pytest_modeleval.registry import SUITES
from pytest_modeleval.report import write_report_files
from pytest_modeleval.report.renderers.terminal import render_terminal
from pytest_modeleval.report.summary import summarize_results
from pytest_modeleval.storage.cache import clear_cache
from pytest_modeleval.storage.reader import StoredResults, detect_source_kind, read_source
from pytest_modeleval.storage.run_directory import REPORT_FILE, SUMMARY_FILE, create_unique_directory
from pytest_modeleval.system.locks import translate_write_errors


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv` and return 0. Exit with status 2 on an error."""
    parser = _build_parser()
    gc.disable()  # garbage collection would spend a third of the time traversing attempts, which contain no cycles
    try:
        arguments = parser.parse_args(argv)
        lines = arguments.run_command(arguments)
    except ModelevalError as error:
        parser.exit(2, escape_control_characters(f"modeleval: {error}\n"))
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        parser.exit(2, escape_control_characters(f"modeleval: {prefix}{error.strerror}\n"))
    finally:
        gc.enable()
    encoding = sys.stdout.encoding
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _build_parser() -> argparse.ArgumentParser:
    description = "Create projects and reports. Use pytest to run the evaluations."
    parser = argparse.ArgumentParser(prog="modeleval", description=description)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="write a working project; overwrites nothing")
    init.set_defaults(run_command=_run_init)
    init.add_argument("directory", metavar="DIR", nargs="?", type=Path, default=Path(), help="default: the current one")

    report = commands.add_parser("report", help="rank models from earlier runs, with no server")
    report.set_defaults(run_command=_run_report)
    report.add_argument(
        "paths", metavar="PATH", nargs="+", type=Path, help="a run directory, a CSV, or a directory of them"
    )
    report.add_argument("--against", metavar="PATH", type=Path, help="a baseline, run directory or CSV to compare with")
    report.add_argument("--output", metavar="DIR", type=Path, help="output directory (default: a new one in results/)")
    for name, metavar, help_text in CRITERIA:
        report.add_argument(f"--{name}", metavar=metavar, help=help_text)

    clear = commands.add_parser("clear-cache", help="delete cached replies and embeddings, but not servers or models")
    clear.set_defaults(run_command=lambda _: [f"Cleared the reply cache: {clear_cache() / 1e6:.1f} MB"])
    return parser


def _run_init(arguments: argparse.Namespace) -> list[str]:
    directory: Path = arguments.directory
    command = shlex.join([*find_pytest_command(directory.resolve()), "bench", "-m", "smoke"])
    lines = [*write_project(directory), "", "Next:"]
    if directory != Path():
        lines.append(f"  cd {shlex.quote(str(directory))}")
    lines.append(f"  {command} --modeleval-plan   # checks the files; lists the cells and downloads")
    lines.append(f"  {command}                    # measures a tiny model, and prints the report's path")
    return list(map(escape_control_characters, lines))


def _run_report(arguments: argparse.Namespace) -> list[str]:
    output_directory: Path | None = arguments.output
    if output_directory and detect_source_kind(output_directory) == "run" and (output_directory / REPORT_FILE).exists():
        raise InputError(output_directory, None, "contains a run and its report; give --output another directory")
    if (arguments.gate or arguments.tolerance) and not arguments.against:
        raise ConfigurationError("--gate and --tolerance need --against; the stored verdicts of a run do not change")
    sources = [*_read_sources(path) for path in arguments.paths]
    reference_sources = _read_sources(arguments.against) if arguments.against else []
    summary = summarize_results(sources, _build_criteria(arguments, sources), reference_sources, suites=SUITES)

    results_directory = Path("results")
    with translate_write_errors(output_directory or results_directory):
        output_directory = output_directory or create_unique_directory(results_directory, datetime.now(UTC), "report_")
        output_directory.mkdir(parents=True, exist_ok=True)
        write_report_files(summary, output_directory, include_page=True)
    return [
        *render_terminal(summary),
        f"Summary: {output_directory / SUMMARY_FILE}",
        f"Report:  {output_directory / REPORT_FILE}",
    ]


def _read_sources(path: Path) -> list[StoredResults]:
    """Read the run directories and CSV files directly inside `path`, or `path` itself if it contains none."""
    if not path.exists():
        raise InputError(path, None, "no such file or directory")
    children = sorted(path.iterdir()) if detect_source_kind(path) == "baseline" else []
    source_paths = [child for child in children if detect_source_kind(child) == "run" or child.suffix.lower() == ".csv"]
    sources = list(map(read_source, source_paths or [path]))
    if not any(source.rows for source in sources):
        raise InputError(path, None, "contains no results")
    return sources


def _build_criteria(arguments: argparse.Namespace, sources: Sequence[StoredResults]) -> Criteria:
    """Return the criteria of the newest run in `sources`, overridden by `arguments`."""
    newest_run = max((source.run for source in sources if source.run), key=lambda run: run.started, default=None)
    stored_options = newest_run.options if newest_run else {}
    overrides = {name: value for name in Criteria.model_fields if (value := getattr(arguments, name)) is not None}
    try:
        return Criteria.model_validate(stored_options | overrides)
    except ValidationError as error:
        raise make_option_error(error, "--") from None
