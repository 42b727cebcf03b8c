"""The plugin of the xdist controller: it configures the workers, starts the recorder and handles crashes."""

from collections.abc import Generator, Sequence
from importlib.metadata import version
from typing import Any
from unittest import mock

import pytest

from pytest_modeleval.core.errors import ModelevalError
from pytest_modeleval.core.results import Result
from pytest_modeleval.core.urls import is_loopback
from pytest_modeleval.plugin import options
from pytest_modeleval.plugin.node_ids import parse_cell_key
from pytest_modeleval.plugin.ordering import assign_scopes
from pytest_modeleval.plugin.project_source import load_project
from pytest_modeleval.plugin.recorder import start_recording
from pytest_modeleval.plugin.report_payload import ReportPayload
from pytest_modeleval.plugin.rerun_commands import CommandBuilder
from pytest_modeleval.plugin.resume import get_finished_rows
from pytest_modeleval.plugin.resume_arguments import get_withheld_opt_ins
from pytest_modeleval.plugin.worker_assignment import WorkerAssignment, assign_workers
from pytest_modeleval.plugin.xdist.scheduler import ModelScheduler


class Controller:
    """Implements xdist's controller hooks for a run that may have cells."""

    _session: pytest.Session

    def __init__(self) -> None:
        self._hosts: list[str] = []
        #: By the `id` of a worker's spec. A replacement worker has the spec of the worker that it replaces.
        self._assignments: dict[int, WorkerAssignment] = {}
        self._collected_node_ids: list[Sequence[str]] = []
        self._crash_report: pytest.TestReport | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Store `session` for the hooks that do not receive it."""
        self._session = session

    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: Sequence[Any]) -> None:
        """Compute the assignment of each worker in `specs`."""
        self._hosts = list(map(_get_host, specs))
        self._assignments = dict(zip(map(id, specs), assign_workers(self._hosts), strict=True))
        if not (config.option.rsyncdir or config.getini("rsyncdirs")):
            # xdist rejects any path that it does not copy. Each host has the project, so paths are valid unchanged.
            patch = mock.patch("xdist.workermanage.make_reltoroot", lambda _, args: args)
            patch.start()
            config.add_cleanup(patch.stop)

    def pytest_configure_node(self, node: Any) -> None:
        """Send the state of the run to the worker `node`."""
        node.workerinput |= {
            options.RUN_ID_INPUT: options.get_run_id(node.config),
            options.VERSION_INPUT: version("pytest-modeleval"),
            options.ASSIGNMENT_INPUT: tuple(self._assignments[id(node.gateway.spec)]),
            options.FINISHED_ROWS_INPUT: [row.to_json() for row in get_finished_rows(node.config)],
            options.WITHHELD_OPT_INS_INPUT: list(get_withheld_opt_ins(node.config)),
        }

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> ModelScheduler | None:
        """Replace the default scheduler, but none that the user selected with --dist."""
        if config.option.dist != "load":
            return None
        config.option.loadscopereorder = False  # it sorts by test count, but the workers have sorted by cost
        return ModelScheduler(config, log, _read_scopes(config))

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Start recording once all workers have collected the same `ids`. A worker that rejects the run has none."""
        self._collected_node_ids.append(ids)
        have_all_collected = len(self._collected_node_ids) == len(self._assignments)
        is_consistent = all(node_ids == ids for node_ids in self._collected_node_ids)
        if have_all_collected and is_consistent and any(map(parse_cell_key, ids)):
            self._require_exclusive_endpoints()
            start_recording(self._session, ids)

    def _require_exclusive_endpoints(self) -> None:
        """Reject timed requests to one endpoint from several hosts: the device lock is a file, local to each host."""
        settings = options.read_settings(self._session.config)
        if not settings.latency_samples:
            return
        hosts_by_endpoint: dict[str, str] = {}
        for host, assignment in zip(self._hosts, self._assignments.values(), strict=True):
            endpoint = assignment.get_endpoint(settings)
            if endpoint and not is_loopback(endpoint) and hosts_by_endpoint.setdefault(endpoint, host) != host:
                raise pytest.UsageError(
                    f"workers on several hosts would time concurrent requests to {endpoint}; "
                    "list one --modeleval-endpoint for each worker, or pass --modeleval-latency-samples=0"
                )

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        """Attach an error row to `report` if the test `crashitem`, which crashed its worker, has a cell."""
        if not (key := parse_cell_key(crashitem)):
            return
        config = self._session.config
        assignment = self._assignments[id(report.node.gateway.spec)]
        settings = assignment.apply_to_settings(options.read_settings(config))
        row = Result(*key, status="error", error=str(report.longrepr))
        row = CommandBuilder(config, settings).add_rerun_commands(row, crashitem)
        ReportPayload(row, is_placeholder=True).attach_to(report)
        report.when = "setup"  # shown as ERROR, like every other failure of the run
        report.location = (report.location[0], None, crashitem.partition("::")[2])
        self._crash_report = report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        """Log a teardown report after a crash, because pytest-html shows a test only after its teardown."""
        yield
        if report is self._crash_report:
            teardown = pytest.TestReport(
                report.nodeid, report.location, {}, "passed", None, "teardown", node=report.node
            )
            self._session.config.hook.pytest_runtest_logreport(report=teardown)


def _get_host(spec: Any) -> str:
    """Return the host of the execnet `spec`, or "" for this machine."""
    if spec.ssh:
        destination = spec.ssh.split()[-1]
        return str(destination.rpartition("@")[2].lower())
    return str(spec.socket.rpartition(":")[0] if spec.socket else spec.via or "")


def _read_scopes(config: pytest.Config) -> dict[str, str]:
    try:
        settings = options.read_settings(config)
        return assign_scopes(load_project(config, settings).candidates, settings)
    except ModelevalError, OSError:
        # The workers report an invalid project. It may also be valid, with hooks that only collection loads.
        return {}
