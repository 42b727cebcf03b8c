"""The assignment of endpoints and GPUs to xdist workers."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from pytest_modeleval.config.settings import Settings
from pytest_modeleval.system.gpu import list_visible_gpus


class WorkerAssignment(NamedTuple):
    """The position of a worker, which determines its endpoint and its GPU."""

    #: The index among all workers of the run.
    run_index: int
    #: The index among the workers on the same host.
    host_index: int
    #: Whether another worker runs on the same host.
    shares_host: bool

    def get_endpoint(self, settings: Settings) -> str | None:
        """Return this worker's element of `settings.endpoints`, or None if there are none."""
        return settings.endpoints[self.run_index % len(settings.endpoints)] if settings.endpoints else None

    def apply_to_settings(self, settings: Settings) -> Settings:
        """Return `settings` with this worker's endpoint and GPU. Call it on the worker, which sees its host's GPUs."""
        gpus = list_visible_gpus(os.environ) if self.shares_host else []
        gpu = gpus[self.host_index % len(gpus)] if len(gpus) > 1 else None
        return settings.model_copy(update={"endpoint": self.get_endpoint(settings), "gpu": gpu})


def assign_workers(hosts: Sequence[str]) -> list[WorkerAssignment]:
    """Return one assignment per worker. `hosts` holds the host of each worker."""
    return [
        WorkerAssignment(index, hosts[:index].count(host), hosts.count(host) > 1) for index, host in enumerate(hosts)
    ]


def count_devices(settings: Settings) -> int:
    """Return how many workers can measure concurrently: one per endpoint, else one per GPU, and at least one."""
    return len(settings.endpoints or list_visible_gpus(os.environ)) or 1
