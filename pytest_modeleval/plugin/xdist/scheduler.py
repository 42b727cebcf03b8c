"""The xdist scheduler that runs all tests of a model on one worker."""

from collections.abc import Mapping
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from pytest_modeleval.plugin.node_ids import parse_cell_key, split_parameter_ids


class ModelScheduler(LoadScopeScheduling):  # type: ignore[misc]
    """Sends each scope to one worker, so that a model is loaded once and a cell is evaluated once.

    `scopes` maps the name of a candidate to its scope. A candidate that it lacks has a scope of its own.
    """

    def __init__(self, config: pytest.Config, log: Any, scopes: Mapping[str, str]) -> None:
        super().__init__(config, log)
        self._scopes = scopes
        self._is_in_first_round = False

    def _split_scope(self, nodeid: str) -> str:
        key = parse_cell_key(nodeid)
        model = key[0] if key else split_parameter_ids(nodeid)[-1]
        return self._scopes.get(model, model) or nodeid

    def schedule(self) -> None:
        """Give each worker one scope. A worker whose scope has only one test needs a second scope immediately."""
        self._is_in_first_round = True
        super().schedule()
        self._is_in_first_round = False
        for _ in range(2):  # a replacement worker starts with no scope
            for node in reversed(self.nodes):  # the last workers have the shortest scopes
                self._reschedule(node)

    def _reschedule(self, node: Any) -> None:
        """Assign the next scope as late as possible. A worker starts a test only when it knows the following one."""
        if self._is_in_first_round:
            return
        if not self.workqueue or self._pending_of(self.assigned_work[node]) < 2:
            super()._reschedule(node)

    def remove_node(self, node: Any) -> str | None:
        """Return the test that crashed `node`, and mark it as done. xdist would also send it to the next worker."""
        for tests in self.assigned_work[node].values():
            for node_id, is_done in tests.items():
                if not is_done:
                    tests[node_id] = True
                    super().remove_node(node)
                    return str(node_id)
        super().remove_node(node)
        return None
