"""Every decision about how a cell is executed, as a pure function of the options and the model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_modeleval.analysis import provenance
from pytest_modeleval.config.candidates import Sampling
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.results import CellKey, Result
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.storage.response_cache import ALL_REQUEST_MODES, RequestMode

DEFAULT_MAX_SLOTS = 8


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Baseline:
    """The results that a run is compared with."""

    results: Mapping[CellKey, Result]
    #: True for a baseline directory, whose replies come from isolated requests; False for a run directory or a CSV.
    is_isolated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """The inputs that are the same for all cells of a run."""

    settings: Settings
    baseline: Baseline | None = None
    #: Whether a failed test can end the run, as with `-x`.
    stops_on_failure: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCapabilities:
    """What the server reports about a model. The defaults apply until it has been loaded."""

    #: An Ollama tag can have a remote host although its candidate is local.
    is_cloud: bool = False
    has_digest: bool = False
    unload_clears_cache: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecutionPolicy:
    """How one cell's requests are sent, and which cached replies may replace them."""

    latency_sample_count: int
    #: The limit on concurrent requests. Free memory and the measured speedup can lower it.
    max_slots: int
    #: Whether a server that an earlier cell gave several slots must first be reloaded with one.
    requires_single_slot: bool
    #: Whether every reply must come from an isolated request, as when a baseline is recorded.
    is_isolated: bool
    #: False for a private task.
    uses_cache: bool
    reusable_modes: frozenset[RequestMode]
    #: Whether a request that equals an earlier one takes that one's reply from the cache.
    deduplicates_requests: bool
    groups_by_prefix: bool
    #: Whether an untimed reply is truncated when it repeats itself.
    stops_loops: bool
    #: Whether the batch's later cells may be timed before their tests start.
    allows_prefetch: bool
    #: Whether the batch's later cells are generated before the judge replaces the model.
    prefetches_before_judging: bool

    @property
    def requires_sequential_replies(self) -> bool:
        """Whether replies are comparable with the baseline only if they are generated in the order of a full run."""
        return "unordered" not in self.reusable_modes

    def disable_concurrency(self) -> ExecutionPolicy:
        """Return the policy for a model whose concurrent requests have failed."""
        return copy.replace(self, max_slots=1, requires_single_slot=True)


def resolve_policy(cell: Cell, options: RunOptions, capabilities: ModelCapabilities | None = None) -> ExecutionPolicy:
    """Return the policy for `cell`. Resolve it again when a load has revealed the model's `capabilities`."""
    capabilities = capabilities or ModelCapabilities()
    settings, task = options.settings, cell.dataset.task
    recorded = options.baseline.results.get(cell.key) if options.baseline else None
    is_cloud = cell.candidate.is_cloud or capabilities.is_cloud
    is_isolated = settings.update_baseline and not is_cloud
    is_reorderable = not (is_isolated or task.is_conversation)
    baseline_allows_concurrency = _baseline_allows_concurrency(options.baseline, recorded, capabilities)
    # Without a digest, a gate against this run could not distinguish the effect of concurrency from other weights.
    is_concurrency_enabled = bool(settings.slots) or capabilities.has_digest or is_cloud
    allows_concurrency = is_reorderable and baseline_allows_concurrency and is_concurrency_enabled
    return ExecutionPolicy(
        latency_sample_count=settings.latency_samples,
        max_slots=(settings.slots or DEFAULT_MAX_SLOTS) if allows_concurrency else 1,
        requires_single_slot=is_isolated or (recorded is not None and not baseline_allows_concurrency),
        is_isolated=is_isolated,
        uses_cache=not task.private,
        reusable_modes=_select_reusable_modes(options.baseline, recorded),
        # Conversations with equal first requests continue with different ones.
        deduplicates_requests=not task.is_conversation,
        groups_by_prefix=is_reorderable,
        # Only a backend with a digest is known to add no randomness or penalty of its own.
        stops_loops=task.stops_loops and capabilities.has_digest and not _can_escape_loop(cell.candidate.options),
        # A fixture can still skip a later test, and nothing may be sent to a cloud service for a skipped test.
        allows_prefetch=not is_cloud,
        prefetches_before_judging=task.scorer.needs_judge and not is_cloud and not options.stops_on_failure,
    )


def _baseline_allows_concurrency(
    baseline: Baseline | None, recorded: Result | None, capabilities: ModelCapabilities
) -> bool:
    """Concurrency changes replies, so the recheck must be able to reproduce the `recorded` ones, if they repeat.

    A cell that is not in the baseline is restricted too, because its concurrent requests would affect later cells.
    """
    if baseline is None or (baseline.is_isolated and capabilities.unload_clears_cache):
        return True
    return recorded is not None and not provenance.is_repeatable(recorded)


def _select_reusable_modes(baseline: Baseline | None, recorded: Result | None) -> frozenset[RequestMode]:
    """Return the request modes of the cached replies that are comparable with the `recorded` ones."""
    if not (baseline and recorded) or baseline.is_isolated:
        return ALL_REQUEST_MODES
    if provenance.is_repeatable(recorded) and not provenance.has_unordered_replies(recorded):
        return frozenset({"sequential"})
    return ALL_REQUEST_MODES


def _can_escape_loop(sampling: Sampling) -> bool:
    has_penalty = sampling.presence_penalty or sampling.frequency_penalty or sampling.repeat_penalty != 1
    return bool(sampling.temperature or has_penalty)
