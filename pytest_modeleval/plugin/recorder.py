"""The only writer of a run's files and its terminal summary. It runs on the controller, and reads only test reports."""

import copy
from collections.abc import Callable, Generator, Sequence

import pytest

from pytest_modeleval.analysis.comparison import Comparison
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ModelevalError, RunError
from pytest_modeleval.core.files import write_file_atomically
from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import CellKey, Result
from pytest_modeleval.plugin import benchmark
from pytest_modeleval.plugin.baseline_pruning import prune_baseline
from pytest_modeleval.plugin.next_step import describe_next_step
from pytest_modeleval.plugin.options import RECORDER_PLUGIN, read_settings
from pytest_modeleval.plugin.project_source import ResultListener, get_project_source
from pytest_modeleval.plugin.report_payload import ReportPayload
from pytest_modeleval.plugin.rerun_commands import CommandBuilder, get_selection
from pytest_modeleval.plugin.resume import ResumeState, describe_inputs, get_finished_rows
from pytest_modeleval.plugin.resume_arguments import save_launch_record
from pytest_modeleval.registry import SUITES
from pytest_modeleval.report import write_report_files
from pytest_modeleval.report.blocks import Summary
from pytest_modeleval.report.renderers.terminal import render_terminal
from pytest_modeleval.report.summary import summarize_results
from pytest_modeleval.storage import baseline
from pytest_modeleval.storage.reader import read_source
from pytest_modeleval.storage.run_directory import (
    REPORT_FILE,
    RESULTS_FILE,
    SUMMARY_FILE,
    RunDirectory,
    RunLevelFailure,
    lock_run,
)
from pytest_modeleval.system.locks import translate_write_errors
lazy from pytest_modeleval.plugin.html import start_html_report


def start_recording(session: pytest.Session, node_ids: Sequence[str]) -> None:
    """Create or reopen the run directory, and register the recorder. Call this once `node_ids` are known to run."""
    config = session.config
    try:
        settings = read_settings(config)
        benchmark.require_timings(config, settings)
        listeners = get_project_source(config).create_result_listeners(settings)
        directory = _open_run_directory(config, settings, node_ids)
    except ModelevalError as error:
        raise pytest.UsageError(escape_control_characters(str(error))) from None
    has_pytest_html = all(map(config.pluginmanager.has_plugin, ("html", "metadata")))
    recorder = Recorder(session, settings, directory, listeners, writes_page=not has_pytest_html)
    config.pluginmanager.register(recorder, RECORDER_PLUGIN)
    if has_pytest_html:
        start_html_report(session, directory.path / REPORT_FILE, lambda: recorder.summary, recorder.save_page)


def _open_run_directory(config: pytest.Config, settings: Settings, node_ids: Sequence[str]) -> RunDirectory:
    if resume_state := ResumeState.find(config):
        return resume_state.reopen_directory(node_ids)
    results_directory = config.rootpath / "results"
    config.add_cleanup(lock_run(settings.run_id, results_directory))
    inputs = describe_inputs(config, settings, node_ids)
    save_launch_record(config, settings, inputs.selection)
    return RunDirectory.create(settings, results_directory, inputs)


class Recorder:
    """Stores each result in `directory` and the baseline, passes it to `listeners`, and writes the reports at the end.

    `writes_page` is False if pytest-html produces report.html.
    """

    #: Set when the session finishes.
    summary: Summary

    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        directory: RunDirectory,
        listeners: Sequence[ResultListener],
        *,
        writes_page: bool,
    ) -> None:
        self._session = session
        self._config = session.config
        self._settings = settings
        self._directory = directory
        self._listeners = listeners
        self._writes_page = writes_page
        self._reported_node_ids: set[str] = set()
        #: For each cell that has a row, whether the row has an accuracy.
        self._has_accuracy: dict[CellKey, bool] = {}
        self._placeholders: list[ReportPayload] = []
        self._deleted_cells: set[CellKey] = set()
        self._failures: list[RunLevelFailure] = []
        self._pruning_message = ""
        self._can_resume = False
        for row in get_finished_rows(self._config):
            self._has_accuracy[row.key] = True
            self._notify_listeners(row)

    @property
    def has_rows(self) -> bool:
        """Whether results.csv has any row."""
        return bool(self._has_accuracy)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Store the payload of `report`. Stop the run if that fails, because all later results would be lost too."""
        self._reported_node_ids.add(report.nodeid)
        if payload := ReportPayload.detach_from(report):
            self._deleted_cells.update(payload.deleted_cells)
            if payload.is_placeholder:
                self._placeholders.append(payload)
            elif not self._store_payload(payload):
                self._placeholders = []
                pytest.exit("the results cannot be saved")

    def _store_payload(self, payload: ReportPayload) -> bool:
        """Store the first result of each cell. Return whether the cell of `payload` now has a row."""
        if payload.result.key in self._has_accuracy:
            return True
        # The baseline comes first, because the row tells a resumed run that the cell is finished.
        result = self._write_baseline_entry(payload.result, payload.baseline_entry)
        if not self._try_write(lambda: self._directory.add_result(result, payload.host)):
            return False
        self._has_accuracy[result.key] = result.accuracy is not None
        self._can_resume |= result.status == "error"
        try:
            self._directory.add_to_extra_csv(result)
        except ModelevalError as error:
            self._add_failure(f"--modeleval-csv: {error}")
            self._can_resume = True
        self._notify_listeners(result)
        return True

    def _write_baseline_entry(self, result: Result, entry: str | None) -> Result:
        """Write `entry`, if any, to the baseline. Return `result` with the entry's hash, or with the write error."""
        if not (entry and self._settings.baseline):
            return result
        try:
            baseline.write_cell(self._settings.baseline, result.key, entry)
        except RunError as error:
            self._can_resume = True
            comparison = Comparison.model_validate(result.typed_extras.gate)
            comparison = copy.replace(comparison, verdict="unchecked", reason=f"it was not recorded: {error}")
            return comparison.attach_to_result(result)
        return result.with_extras(entry_hash=compute_hash(entry))

    def _try_write(self, write: Callable[[], None]) -> bool:
        """Call `write`, which changes the run directory, and return whether it succeeded. An error fails the run."""
        try:
            with translate_write_errors(self._directory.path):
                write()
        except RunError as error:
            self._add_failure(str(error))
            self._can_resume = True
            return False
        return True

    def _notify_listeners(self, result: Result) -> None:
        for listener in self._listeners:
            try:
                listener.handle_result(result)
            except RunError as error:
                self._add_failure(str(error))

    def _add_failure(self, text: str) -> None:
        if (failure := RunLevelFailure(text=text)) not in self._failures:
            self._failures.append(failure)

    # Wraps the hook of pytest-html, which writes the page, and runs inside the hook of the terminal reporter.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Store the placeholders, set the exit status, and write the reports."""
        for payload in self._placeholders:
            self._store_payload(payload)
        self._check_completeness()
        self._failures += benchmark.list_regressions(self._config)
        self._update_summary()
        try:
            return (yield)
        finally:
            path = self._directory.path
            self._write_final_file(lambda: write_report_files(self.summary, path, include_page=self._writes_page))
            # run.json comes last, so that a run that is marked as finished has all of its files.
            self._write_final_file(lambda: self._directory.finish(int(self._session.exitstatus), self._failures))

    def save_page(self, page: str) -> bool:
        """Write `page` to report.html, and return whether that succeeded."""
        return self._write_final_file(lambda: write_file_atomically(self._directory.path / REPORT_FILE, page))

    def _write_final_file(self, write: Callable[[], None]) -> bool:
        """Like `_try_write`, but an error also updates the summary for the remaining files and the terminal."""
        is_written = self._try_write(write)
        if not is_written:
            self._update_summary()
        return is_written

    def _check_completeness(self) -> None:
        """Add the failures of a run that stopped early or measured nothing, and prune the baseline."""
        session = self._session
        has_unreported_tests = len(self._reported_node_ids) < session.testscollected
        ended_early = has_unreported_tests or session.exitstatus > pytest.ExitCode.TESTS_FAILED
        self._can_resume |= ended_early
        if ended_early and self._settings.baseline:
            self._add_failure("The run stopped early, so later cells may be unchecked.")
        if self.has_rows and not any(self._has_accuracy.values()):
            self._add_failure("The run fails, because it measured nothing.")
        is_complete = not ended_early and all(self._has_accuracy.values())
        outcome = prune_baseline(self._config, self._settings, self._deleted_cells, is_complete=is_complete)
        self._pruning_message = outcome.message
        if outcome.failure:
            self._failures.append(outcome.failure)

    def _update_summary(self) -> None:
        """Summarize the stored files, so that `modeleval report` gives the same summary, and set the exit status."""
        session = self._session
        metadata = self._directory.build_finished_metadata(int(session.exitstatus), self._failures)
        source = copy.replace(read_source(self._directory.path), run=metadata)
        self.summary = summarize_results([source], self._settings, suites=SUITES)
        if self.summary.failed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print the summary, the paths of the run's files, and the command to run next."""
        terminalreporter.section("modeleval")
        for line in render_terminal(self.summary):
            terminalreporter.write_line(line)
        lines = [self._pruning_message] if self._pruning_message else []
        if self._can_resume:
            builder = CommandBuilder(self._config, self._settings)
            command = builder.build_resume_command(self._directory.path, get_selection(self._config))
            lines.append(f"To run only what has no result yet:\n{command}")
        lines += self._list_file_paths()
        lines += [*listener.summary_lines for listener in self._listeners]
        if self.summary.is_smoke and self._session.exitstatus == pytest.ExitCode.OK and not self._settings.baseline:
            lines += describe_next_step(self._config, self._settings)
        for line in lines:
            terminalreporter.write_line(escape_control_characters(line))

    def _list_file_paths(self) -> list[str]:
        directory = self._directory.path
        files = {"Results:": RESULTS_FILE, "Summary:": SUMMARY_FILE, "Report: ": REPORT_FILE}
        if self.summary.is_smoke and (directory / REPORT_FILE).exists():
            files = {"Report:": REPORT_FILE}
        return [f"{label} {directory / name}" for label, name in files.items() if (directory / name).exists()]
