"""Parametrize tests over cells, and set their ids, markers and order. Collection contacts no server."""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.permissions import PermissionResolver
from pytest_modeleval.core.errors import ConfigurationError, InputError, ModelevalError
from pytest_modeleval.core.formatting import escape_control_characters
from pytest_modeleval.engine.cells import Cell, build_cells
from pytest_modeleval.engine.completed_cells import CompletedCells
from pytest_modeleval.engine.cost import estimate_cost
from pytest_modeleval.plugin import benchmark
from pytest_modeleval.plugin.options import (
    COLLECTION_PLUGIN,
    VERSION_INPUT,
    get_cli_options,
    get_worker_input,
    read_settings,
)
from pytest_modeleval.plugin.ordering import assign_scopes, order_test_parameters
from pytest_modeleval.plugin.project_source import create_registry, get_project_source
from pytest_modeleval.plugin.resume import get_finished_rows
from pytest_modeleval.plugin.resume_arguments import get_withheld_opt_ins
from pytest_modeleval.tasks.sample_store import SampleStore

_JUDGE_PROMPT_TOKENS = 4096


def get_test_parameter(item: pytest.Item) -> Cell | Candidate | None:
    """Return the cell or candidate over which `item` is parametrized, or None for any other test."""
    callspec = getattr(item, "callspec", None)
    values = callspec.params.values() if callspec else ()
    return next((value for value in values if isinstance(value, Cell | Candidate)), None)


def get_candidate(parameter: Cell | Candidate) -> Candidate:
    """Return the candidate of the test parameter `parameter`."""
    return parameter.candidate if isinstance(parameter, Cell) else parameter


class Collection:
    """The project and the cells of a run. It is registered as a plugin when the first test requests a fixture."""

    @classmethod
    def get_or_create(cls, config: pytest.Config) -> Collection:
        """Return the collection of `config`. An invalid option or file becomes a collection error."""
        if collection := cls.find(config):
            return collection
        try:
            collection = cls(config)
        except ModelevalError as error:
            raise pytest.Collector.CollectError(escape_control_characters(str(error))) from None
        config.pluginmanager.register(collection, COLLECTION_PLUGIN)
        return collection

    @classmethod
    def find(cls, config: pytest.Config) -> Collection | None:
        """Return the collection of `config`, or None if no test has requested a fixture."""
        collection: Collection | None = config.pluginmanager.get_plugin(COLLECTION_PLUGIN)
        return collection

    def __init__(self, config: pytest.Config) -> None:
        _require_controller_version(config)
        self.settings = read_settings(config)
        registry = create_registry(config)
        self.backends = registry.backends
        self.project = get_project_source(config).load_project(self.settings, registry)
        self._cells = self._build_cells()
        self.permissions = self._create_permission_resolver(config)
        #: `project.judge`, with the `num_ctx` that the selected cells need once `select_cells` has run.
        self.judge = self.project.judge
        #: The cells whose `result` a selected test requests. `select_cells` sets them.
        self.measured_cells: list[Cell] = []
        #: The measured cells that have a test which no mark skips. Their requests may be sent before the test starts.
        self.expected_cells: list[Cell] = []
        self.completed_cells = CompletedCells(get_finished_rows(config))
        self.sample_store = SampleStore(self.settings, config.rootpath)
        config.add_cleanup(self.sample_store.close)
        #: The parent and the name of each test function that requests `result`.
        self._result_functions: set[tuple[object, str]] = set()
        _register_tier_markers(config, self.project.candidates)
        if benchmark.is_requested(config):
            config.pluginmanager.register(benchmark.LatencyReplayPlugin(self.get_measured_cell), "modeleval-benchmark")

    def _build_cells(self) -> list[Cell]:
        project, settings = self.project, self.settings
        if not project.candidates:
            raise ConfigurationError(f"{settings.candidates} lists no candidates")
        listed_cells = project.listed_cells or set()
        cells = [
            *build_cells(candidate, project.datasets, listed_cells, settings.candidates.name)
            for candidate in project.candidates
        ]
        if not cells:
            cause = "contains no task directory, such as calibration/dataset.jsonl; mobile tasks run only when named"
            raise InputError(settings.datasets, None, cause)
        return cells

    def _create_permission_resolver(self, config: pytest.Config) -> PermissionResolver:
        """Derive the opt-ins from the command line. Ini values, and the withheld arguments of a resume, give none."""
        withheld = get_withheld_opt_ins(config)
        cli_options = get_cli_options(config, exclude=withheld)
        unset_values = {"model": (), "endpoint": None, "judge": None}
        update = {name: value for name, value in unset_values.items() if name not in cli_options}
        markers = "" if "markexpr" in withheld else config.option.markexpr
        keywords = "" if "keyword" in withheld else config.option.keyword
        test_paths = [] if "file_or_dir" in withheld else config.args
        names = [*(path.partition("[")[2] for path in test_paths), *self.project.opt_in_names]
        return PermissionResolver(self.settings.model_copy(update=update), markers, keywords, names)

    def parametrize(self, metafunc: pytest.Metafunc, parameter_fixture: str, requested_fixtures: set[str]) -> None:
        """Parametrize `parameter_fixture` over the cells, or over the candidates if only `model` is requested."""
        # pytest joins this id to an earlier one with "-". The brackets keep the model a separate part of the id.
        prefix = "][" if metafunc._calls else ""
        candidates = self.project.candidates
        marks = {candidate.name: _create_candidate_marks(candidate) for candidate in candidates}
        if requested_fixtures == {"model"}:
            parameters = [
                pytest.param(candidate, id=prefix + candidate.name, marks=marks[candidate.name])
                for candidate in candidates
            ]
        else:
            parameters = [
                pytest.param(cell, id=prefix + "][".join(cell.key), marks=[_create_cell_mark(cell), *marks[cell.model]])
                for cell in self._cells
            ]
        if "result" in requested_fixtures:
            self._result_functions.add((metafunc.definition.parent, metafunc.definition.name))
        # `result` and `model` send requests, so they are set up after the other fixtures, which may skip the test.
        metafunc.fixturenames.sort(key=lambda name: name in requested_fixtures - {"cell"})
        metafunc.parametrize(parameter_fixture, parameters, indirect=True)

    def get_measured_cell(self, item: pytest.Item) -> Cell | None:
        """Return the cell whose `result` the test `item` requests, if any."""
        if (item.parent, getattr(item, "originalname", None)) not in self._result_functions:
            return None
        parameter = get_test_parameter(item)
        return parameter if isinstance(parameter, Cell) else None

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Deselect the tests of cloud models that have no opt-in, and sort `items`."""
        blocked_models = {
            candidate.name
            for candidate in self.project.candidates
            if candidate.is_cloud and not self.permissions(candidate).cloud
        }
        selected: list[pytest.Item] = []
        deselected: list[pytest.Item] = []
        for item in items:
            parameter = get_test_parameter(item)
            if parameter and get_candidate(parameter).name in blocked_models:
                deselected.append(item)
            else:
                selected.append(item)
        if deselected:
            config.hook.pytest_deselected(items=deselected)
        items[:] = selected
        self.sort_items(items)  # --stepwise assumes that all tests before its failed test have passed

    def sort_items(self, items: list[pytest.Item]) -> None:
        """Sort `items` in place: unrelated tests first and in their order, then as `order_test_parameters` says."""
        parameters = order_test_parameters(self.project.candidates, self._cells, self.settings)
        indexes = {id(parameter): index for index, parameter in enumerate(parameters)}

        def get_sort_key(item: pytest.Item) -> tuple[int, bool]:
            parameter = get_test_parameter(item)
            if parameter is None:
                return -1, False
            return indexes[id(parameter)], self.get_measured_cell(item) is None

        items.sort(key=get_sort_key)

    def sort_items_by_cost(self, items: list[pytest.Item]) -> None:
        """Move the slowest scopes to the front of `items`, so that no worker starts one near the end of the run."""
        scopes = assign_scopes(self.project.candidates, self.settings)
        costs: defaultdict[str, float] = defaultdict(float)
        for cell in self.expected_cells:
            if cell not in self.completed_cells:
                sample_count = self.sample_store.count_samples(cell.dataset)
                costs[scopes[cell.model]] += estimate_cost(cell, sample_count, self.settings.repeats)

        def get_sort_key(item: pytest.Item) -> float:
            parameter = get_test_parameter(item)
            return -costs[scopes[get_candidate(parameter).name]] if parameter else -math.inf

        items.sort(key=get_sort_key)

    def select_cells(self, items: Sequence[pytest.Item]) -> None:
        """Set `measured_cells`, `expected_cells` and `judge` from `items`, the final list of tests."""
        cells_by_item = {item: cell for item in items if (cell := self.get_measured_cell(item))}
        self.measured_cells = list(dict.fromkeys(cells_by_item.values()))
        self.expected_cells = list(
            dict.fromkeys(cell for item, cell in cells_by_item.items() if _marks_allow_run(item))
        )
        # The judge reads a complete reply, which may fill the context of a task that sets its own length.
        context_lengths = [
            cell.candidate.num_ctx
            for cell in self.measured_cells
            if cell.dataset.task.context_tokens and cell.dataset.task.scorer.needs_judge
        ]
        if context_lengths and (judge := self.project.long_context_judge):
            self.judge = judge.apply_task_defaults(max(context_lengths) + _JUDGE_PROMPT_TOKENS)


def _require_controller_version(config: pytest.Config) -> None:
    """Reject a worker with another release than the controller's, since prompts and scorers may differ."""
    expected = get_worker_input(config, VERSION_INPUT)
    if expected and expected != (installed := version("pytest-modeleval")):
        raise ConfigurationError(
            f"this worker has pytest-modeleval {installed}, and the run was started with {expected}"
        )


def _marks_allow_run(item: pytest.Item) -> bool:
    """Return whether pytest will set up the fixtures of `item`, given its skip, skipif and xfail marks."""
    try:
        if evaluate_skip_marks(item):
            return False
        xfail = evaluate_xfail_marks(item)
    except pytest.fail.Exception, TypeError, ValueError:  # pytest reports an invalid mark as a setup error
        return False
    return xfail is None or xfail.run or bool(item.config.option.runxfail)


def _register_tier_markers(config: pytest.Config, candidates: Sequence[Candidate]) -> None:
    for tier in {candidate.tier for candidate in candidates if candidate.tier}:
        if not any(line.startswith(f"{tier}:") for line in config.getini("markers")):
            config.addinivalue_line("markers", f"{tier}: a candidate of this tier")


def _create_candidate_marks(candidate: Candidate) -> list[pytest.MarkDecorator]:
    names = {"cloud" if candidate.is_cloud else "local"}
    if candidate.tier and candidate.tier != "local":  # a cloud model is not local, whatever its tier
        names.add(candidate.tier)
    return [getattr(pytest.mark, name) for name in sorted(names)]


def _create_cell_mark(cell: Cell) -> pytest.MarkDecorator:
    return pytest.mark.cell(model=cell.model, task=cell.task, mode=cell.mode, language=cell.language)
