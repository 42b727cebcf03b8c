"""Connects the fixtures to the engine, and attaches results to test reports, in the process that runs the tests."""

import os
from collections import defaultdict
from collections.abc import Generator
from typing import NoReturn

import pytest

from pytest_modeleval.backends.http.throttle import Throttle, active_throttle
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.errors import Failure, ModelevalError
from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.core.results import COLUMNS, CellKey, Result, Status
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.device_lock import require_separate_embedder
from pytest_modeleval.engine.engine import Engine
from pytest_modeleval.engine.gate import Gate
from pytest_modeleval.engine.model_handle import ModelHandle
from pytest_modeleval.plugin.baseline_matcher import BaselineMatcher
from pytest_modeleval.plugin.benchmark import replay_latencies
from pytest_modeleval.plugin.collection import Collection, get_candidate, get_test_parameter
from pytest_modeleval.plugin.report_payload import ReportPayload
from pytest_modeleval.plugin.rerun_commands import CommandBuilder
from pytest_modeleval.report.explanation import explain_gate_failure, format_gate_reason
from pytest_modeleval.system.host import describe_host
from pytest_modeleval.system.progress import Progress

_RESULT_KEY = pytest.StashKey[Result]()
_JUNIT_PROPERTY_COLUMNS = [name for name in COLUMNS if name not in ("error", "extras_json")]


class Execution:
    """The plugin that evaluates the cells of `collection` when their tests request them."""

    KEY = pytest.StashKey["Execution"]()

    @classmethod
    def start(cls, config: pytest.Config, collection: Collection) -> None:
        """Register the plugin. Call this while pytest is not capturing, so that progress goes to the real stderr."""
        config.stash[cls.KEY] = cls(config, collection)
        config.pluginmanager.register(config.stash[cls.KEY], "modeleval-execution")

    def __init__(self, config: pytest.Config, collection: Collection) -> None:
        settings, project, measured_cells = collection.settings, collection.project, collection.measured_cells
        self._collection = collection
        self._is_worker = hasattr(config, "workerinput")
        if self._is_worker:
            require_separate_embedder(settings)
        self._gate: Gate | None = None
        #: The baseline's cells that the project no longer has. They are sent with the first result.
        self._deleted_cells: list[CellKey] = []
        if settings.baseline and measured_cells:
            self._gate = Gate(settings.baseline, settings, len(measured_cells))
            if project.listed_cells is not None:
                self._deleted_cells = self._gate.list_deleted_cells(project.datasets, project.listed_cells)
        self._host = describe_host()
        self._commands = CommandBuilder(config, settings)
        stderr = os.fdopen(os.dup(2), "w", errors="replace")
        config.add_cleanup(stderr.close)
        progress = Progress(stderr)
        self._throttles: defaultdict[str, Throttle] = defaultdict(lambda: Throttle(progress.write_line))
        has_private_task = any(cell.dataset.task.private for cell in measured_cells)
        self._engine = Engine(
            [cell for cell in collection.expected_cells if cell not in collection.completed_cells],
            settings=settings.model_copy(update={"has_private_task": has_private_task}),
            backend_types=collection.backends,
            permissions=collection.permissions,
            sample_store=collection.sample_store,
            progress=progress,
            judge=collection.judge,
            gate=self._gate,
            stops_on_failure=bool(config.getoption("maxfail") or config.getoption("stepwise", False)),
            max_tokens_hint=project.max_tokens_hint,
        )

    def close(self) -> None:
        """Stop the engine, and free the samples before the recorder reads the results back."""
        self._collection.sample_store.clear()
        self._engine.close()

    def get_result(self, cell: Cell, request: pytest.FixtureRequest) -> Result:
        """Return the `result` fixture of `cell` for `request`, or skip or fail its test."""
        result = self._require_result(cell, request.node)
        for name in _JUNIT_PROPERTY_COLUMNS:
            if (value := getattr(result, name)) is not None:
                request.node.user_properties.append((name, escape_control_characters(str(value))))
        replay_latencies(result, request)
        return result

    def get_model(self, parameter: Cell | Candidate, item: pytest.Item) -> ModelHandle:
        """Return the `model` fixture for the test `item`, whose parameter is `parameter`, or skip or fail it."""
        if cell := self._collection.get_measured_cell(item):
            self._require_result(cell, item)  # first, so that the cell has its row even if the model fails to load
        try:
            return self._engine.get_model(get_candidate(parameter))
        except ModelevalError as error:
            failure = Failure.from_error(error, "load")
        # Outside the handler, so that pytest does not print the chained exception.
        _skip_or_fail_test(failure.message, is_skipped=failure.kind == "skipped")

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> list[str] | None:
        """Give the gate's reason for a failed `result == baseline`."""
        for operand in (left, right):
            if op == "==" and isinstance(operand, BaselineMatcher) and operand.rejected_result:
                return [f"result == baseline: {format_gate_reason(operand.rejected_result)}"]
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """All tests of a model share its throttle, so a lowered concurrency limit applies to its later cells."""
        if not (parameter := get_test_parameter(item)):
            return (yield)
        with active_throttle.set(self._throttles[get_candidate(parameter).name]):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Attach the cell's result to the report of `item`, for the recorder."""
        report = yield
        if _RESULT_KEY in item.stash:
            self._attach_result(item.stash[_RESULT_KEY], report)
            del item.stash[_RESULT_KEY]
        elif call.when == "setup" and call.excinfo and (cell := self._collection.get_measured_cell(item)):
            # After a skip mark, another fixture's failure or a bug, the cell still needs a row.
            status: Status = "skipped" if report.skipped else "error"
            error = f"the test's set-up ended with {_describe_exception(call.excinfo)}; see pytest's output"
            result = Result(*cell.key, backend=cell.candidate.backend, status=status, error=error)
            self._attach_result(self._commands.add_rerun_commands(result, item.nodeid), report, is_placeholder=True)
        if call.when == "call" and report.failed and isinstance(item, pytest.Function):
            _add_gate_section(item.funcargs.get("baseline"), report)
        return report

    def _require_result(self, cell: Cell, item: pytest.Item) -> Result:
        try:
            result = self._collection.completed_cells.get_result(cell, self._engine.get_result)
        except pytest.fail.Exception:  # pytest-timeout can raise it at any point
            self._engine.unload_model()
            raise
        result = item.stash[_RESULT_KEY] = self._commands.add_rerun_commands(result, item.nodeid)
        if result.error:
            _skip_or_fail_test(result.error, is_skipped=result.status == "skipped")
        return result

    def _attach_result(self, result: Result, report: pytest.TestReport, *, is_placeholder: bool = False) -> None:
        baseline_entry = self._gate.pop_entry(result.key) if self._gate else None
        if result.accuracy is None:  # a resumed run can reject a result after the gate has created its entry
            baseline_entry = None
        payload = ReportPayload(result, is_placeholder, baseline_entry, self._deleted_cells, self._host)
        payload.attach_to(report, is_serialized=self._is_worker)
        self._deleted_cells = []


def _describe_exception(exception_info: pytest.ExceptionInfo[BaseException]) -> str:
    """Name the exception without its message, which may contain a secret."""
    is_failure = exception_info.errisinstance(pytest.fail.Exception)
    if is_failure and str(exception_info.value).startswith("Timeout"):
        return "a timeout of pytest-timeout"
    return exception_info.typename


def _add_gate_section(baseline: object, report: pytest.TestReport) -> None:
    """Explain a gate failure in a section of `report`, because pytest truncates an assertion to eight lines."""
    add_section = getattr(report.longrepr, "addsection", None)
    if isinstance(baseline, BaselineMatcher) and baseline.rejected_result and add_section:
        add_section("against the baseline", "\n".join(explain_gate_failure(baseline.rejected_result)))


def _skip_or_fail_test(message: str, *, is_skipped: bool) -> NoReturn:
    # A server's error message must not start a line, where a CI system could interpret it as a command.
    message = escape_control_characters(message).replace("\n", "\n| ")
    if is_skipped:
        pytest.skip(message)
    pytest.fail(message, pytrace=False)
