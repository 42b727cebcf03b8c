"""The phases of one cell: timed, concurrent, sequential and isolated requests."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.errors import Failure, RunError
from pytest_modeleval.core.hashing import compute_cache_key
from pytest_modeleval.core.model_info import RequestDeviations
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.dispatcher import PROBE_REQUEST_COUNT, LatencyEstimator, dispatch_requests
from pytest_modeleval.engine.hardware import describe_hardware
from pytest_modeleval.engine.loaded_model import LoadedModel
from pytest_modeleval.engine.model_manager import ModelManager
from pytest_modeleval.engine.planner import plan_queue
from pytest_modeleval.engine.policy import ExecutionPolicy, ModelCapabilities, RunOptions
from pytest_modeleval.engine.records import CellRequests, Measurement, WorkItem
from pytest_modeleval.engine.requests import build_warm_up_request
from pytest_modeleval.engine.responses import ResponseTable
from pytest_modeleval.engine.tool_check import require_tool_support
from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.storage.checkpoints import Timing, TimingCheckpoint
from pytest_modeleval.storage.response_cache import ModelInfo, RequestMode, ResponseCache
from pytest_modeleval.system.memory_monitor import MemoryMonitor, MemoryUsage
from pytest_modeleval.system.progress import Progress
from pytest_modeleval.tasks.sample_store import SampleStore


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class ExecutionContext:
    """The options and services that all cells of a process share."""

    options: RunOptions
    models: ModelManager
    cache: Cache
    sample_store: SampleStore
    progress: Progress


class CellExecution:
    """Generates the responses of `cell`. `resolve_policy` returns its policy for a model's capabilities.

    Call `run_latency_phase`, then `run_concurrent_phase` if `is_concurrency_worthwhile`, then `run_sequential_phase`.
    A failed request sets `failure`. Later phases then send nothing, and the finished responses are kept.
    """

    _table: ResponseTable
    _checkpoint: TimingCheckpoint

    def __init__(
        self,
        cell: Cell,
        context: ExecutionContext,
        resolve_policy: Callable[[Cell, ModelCapabilities], ExecutionPolicy],
    ) -> None:
        self.cell = cell
        self.failure: Failure | None = None
        self.capabilities = ModelCapabilities()
        self.server_warnings: list[str] = []
        self._context = context
        self._resolve_policy = resolve_policy
        self._has_measurement = False
        self._memory = MemoryUsage()
        self._deviations = RequestDeviations()
        self._estimator = LatencyEstimator()
        self._pending_items: deque[WorkItem] = deque()
        self._duplicate_items: Sequence[WorkItem] = ()
        #: False if cached replies make the remaining requests differ in order from those of a full run.
        self._is_in_order = True
        #: The model that was last loaded for requests after the latency phase.
        self._untimed_model: LoadedModel | None = None

    @property
    def policy(self) -> ExecutionPolicy:
        """The policy for what is now known about the model."""
        return self._resolve_policy(self.cell, self.capabilities)

    @property
    def has_pending_items(self) -> bool:
        """Whether the cell has more requests to send."""
        return bool(self._pending_items) and not self.failure

    def get_measurement(self) -> Measurement | None:
        """Return the responses so far, or None if the cell failed before its first sample."""
        if not self._has_measurement:
            return None
        return Measurement(
            requests=self._table.requests,
            responses=self._table.responses,
            timings=self._checkpoint.timings,
            model_info=self._table.model_info,
            hardware=self._table.hardware,
            memory=self._memory,
            deviations=self._deviations,
            server_warnings=tuple(dict.fromkeys([*self._checkpoint.warnings, *self.server_warnings])),
        )

    def run_latency_phase(self, requests: CellRequests, last_model_info: ModelInfo | None) -> None:
        """Restore cached replies to `requests`, and do all the work that needs one slot and an idle device.

        The model is not loaded if the cache has everything for `last_model_info`.
        """
        is_restored = last_model_info is not None
        if last_model_info:
            self._restore_state(requests, last_model_info)
        if not (is_restored and self._checkpoint.is_complete and all(self._table.responses)):
            needs_timings = not self._checkpoint.is_complete if is_restored else self.policy.latency_sample_count > 0
            model, model_info = self._load_model(single_slot=needs_timings)
            if not is_restored or model_info.cache_scope != self._table.model_info.cache_scope:
                self._restore_state(requests, model_info)
            self._measure_model(model)
        if self.failure and not self.failure.sample_id:  # the warm-up failed
            return
        queue = plan_queue(requests.items, self._table.list_request_keys(), self._table.responses, self.policy)
        self._pending_items = deque(queue.items)
        self._duplicate_items = queue.duplicate_items
        self._is_in_order = not self._table.has_cached_responses
        self._has_measurement = True

    def is_concurrency_worthwhile(self) -> bool:
        """Return whether several slots should be faster. Sends a few samples unless the latency is known."""
        if not self.has_pending_items or self.policy.max_slots == 1:
            return False
        model = self._load_untimed_model(single_slot=False)
        if not model:
            return False
        policy = self.policy
        while self.has_pending_items and self._estimator.reply_count < PROBE_REQUEST_COUNT:
            self._send_item(model, self._pending_items.popleft(), self._get_request_mode(model), policy.stops_loops)
        if not self.has_pending_items or policy.max_slots == 1:
            return False
        if not self._estimator.is_restart_worthwhile(len(self._pending_items), model.restart_seconds):
            return False
        # One prompt already saturates a CPU, so only decoding gets faster there.
        if self._table.hardware.on_gpu is False and not self._estimator.is_decode_bound:
            return False
        return model.get_max_slots(policy.max_slots) > 1

    def start_embedder_import(self) -> None:
        """Overlap the import with the remaining requests, unless the model needs the CPU."""
        if self.has_pending_items and self._table.hardware.on_gpu:
            self._context.models.start_embedder_import()

    def run_concurrent_phase(self) -> Failure | None:
        """Send pending items concurrently, until none is left or that proves slower.

        A returned failure may be caused by concurrency alone, so it does not fail the cell: its item stays pending.
        """
        model = self._load_untimed_model(single_slot=False)
        if not model:
            return None
        policy, progress = self.policy, self._context.progress

        def send_item(item: WorkItem) -> Reply:
            return model.generate_reply(item.build_request(stops_loops=policy.stops_loops))

        try:
            if model.slot_count == 1:
                slot_count = model.get_max_slots(policy.max_slots)
                with progress.show_step(f"{self.cell.model} continues with up to {slot_count} concurrent requests"):
                    model.set_slot_count(slot_count)
            replies = dispatch_requests(send_item, self._pending_items, model.slot_count, self._estimator)
            with contextlib.closing(replies), progress.show_bar(str(self.cell), len(self._pending_items)) as update:
                for finished_count, (item, reply) in enumerate(replies, start=1):
                    self._table.complete_attempt(model, item, reply, "unordered")
                    update(finished_count)
        except RunError as error:
            return Failure.from_error(error, "generate")
        return None

    def run_sequential_phase(self) -> None:
        """Send all remaining items one at a time. Afterwards the model may be unloaded."""
        if not self._has_measurement:
            return
        policy = self.policy
        self._send_items(self._pending_items, is_isolated=policy.is_isolated)
        self._send_items(self._table.restore_responses(self._duplicate_items, policy), is_isolated=policy.is_isolated)
        self._pending_items, self._duplicate_items = deque(), ()
        if self._untimed_model:
            if not self.failure:
                self.server_warnings += self._untimed_model.get_contention_warnings(has_timed_requests=False)
            # Some parameters are first sent, and can first be rejected, after the warm-up.
            self._deviations = self._untimed_model.get_deviations(self._table.requests.template)

    def recheck_items(self, measurement: Measurement, items: Sequence[WorkItem]) -> Measurement:
        """Return `measurement` with new responses to `items`, from isolated requests and never from the cache."""
        self._table = self._create_table(measurement.requests, measurement.model_info)
        self._table.hardware = measurement.hardware
        self._table.responses = list(measurement.responses)
        self._send_items(items, is_isolated=True)
        return copy.replace(measurement, responses=self._table.responses)

    def _get_store(self) -> Cache | None:
        return self._context.cache if self.policy.uses_cache else None

    def _create_table(self, requests: CellRequests, model_info: ModelInfo) -> ResponseTable:
        cache = ResponseCache(self._get_store(), self._context.options.settings, self.cell.candidate, model_info)
        return ResponseTable(self.cell, requests, cache)

    def _restore_state(self, requests: CellRequests, model_info: ModelInfo) -> None:
        """Replace the responses and timings with what the cache has for `model_info`."""
        self._update_capabilities(model_info, unload_clears_cache=self.capabilities.unload_clears_cache)
        self._table = self._create_table(requests, model_info)
        request_keys = self._table.list_request_keys()
        key = compute_cache_key(self._context.options.settings.run_id, self.cell.key, request_keys[0].hex())
        sample_ids = [sample.id for sample in requests.samples]
        target_count = self.policy.latency_sample_count
        self._checkpoint = TimingCheckpoint(self._get_store(), key, sample_ids, request_keys, target_count)
        self._memory = self._checkpoint.memory or MemoryUsage()
        if model_info.cache_scope:
            self._table.restore_all_responses(self.policy)

    def _update_capabilities(self, model_info: ModelInfo, *, unload_clears_cache: bool) -> None:
        self.capabilities = ModelCapabilities(
            is_cloud=model_info.identity.cloud,
            has_digest=model_info.cache_scope is not None,
            unload_clears_cache=unload_clears_cache,
        )

    def _load_model(self, *, single_slot: bool) -> tuple[LoadedModel, ModelInfo]:
        model, model_info = self._context.models.load_model(self.cell.candidate, single_slot=single_slot)
        self._update_capabilities(model_info, unload_clears_cache=model.unload_clears_cache)
        if model.slot_count > 1 and self.policy.requires_single_slot:
            return self._load_model(single_slot=True)
        return model, model_info

    def _load_untimed_model(self, *, single_slot: bool) -> LoadedModel | None:
        """Return the model that the latency phase measured, or None after a failure."""
        if self.failure:
            return None
        try:
            self._untimed_model, model_info = self._load_model(single_slot=single_slot)
        except RunError as error:
            self.failure = Failure.from_error(error, "load")
            return None
        if model_info.cache_scope != self._table.model_info.cache_scope:
            message = "the weights, the server or the accelerator changed during the cell; run it again"
            self.failure = Failure(stage="load", message=message)
            return None
        return self._untimed_model

    def _measure_model(self, model: LoadedModel) -> None:
        """Check tool support, warm up, and take the timings and the memory usage."""
        table, checkpoint = self._table, self._checkpoint
        has_digest = self.capabilities.has_digest
        warm_up_request = build_warm_up_request(table.requests.template, is_cloud=self.capabilities.is_cloud)
        if self.cell.dataset.task.has_tools:
            require_tool_support(model.generate_reply, warm_up_request)
        # If some replies are cached, a warm-up cannot make the others equal to those of a full run.
        if not (checkpoint.is_complete and has_digest and table.has_cached_responses):
            try:
                model.warm_up(warm_up_request, self.cell.model)
            except RunError as error:
                self.failure = Failure.from_error(error, "generate")
                return
            state = model.get_runtime_state()
            if model.slot_count == 1 or not has_digest:
                table.hardware = describe_hardware(table.model_info.identity, state)
            if not has_digest:  # such a server may report its context length only after a request
                table.restore_all_responses(self.policy)
            if model.slot_count == 1:
                self._measure_latency(model, MemoryMonitor(state, model.idle_vram_bytes))
            self._memory = checkpoint.memory or model.resident_memory
            self._deviations = model.get_deviations(table.requests.template)
        if not self.failure:
            checkpoint.add_warnings(model.get_contention_warnings(has_timed_requests=True))

    def _measure_latency(self, model: LoadedModel, monitor: MemoryMonitor) -> None:
        checkpoint = self._checkpoint
        has_timing_without_reply = any(self._table.responses[index] is None for index in checkpoint.timings)
        if has_timing_without_reply and self.policy.requires_sequential_replies:
            checkpoint.discard_timings()  # otherwise the samples that were timed earlier would now be sent last
        with monitor:
            has_sent_requests = self._send_timed_items(model, monitor)
        if not self.failure:
            checkpoint.mark_complete(monitor.read_usage(), has_sent_requests=has_sent_requests)
        model.resident_memory = monitor.read_usage().drop_peaks()

    def _send_timed_items(self, model: LoadedModel, monitor: MemoryMonitor) -> bool:
        """Send uncached prompts until the checkpoint is complete. Return whether any request was sent."""
        table, checkpoint = self._table, self._checkpoint
        items = table.requests.first_repeat_items
        has_sent_requests = False
        cache_matches: list[bool] = []
        total = min(self.policy.latency_sample_count, len(items))
        with self._context.progress.show_bar(f"timing {self.cell}", total) as update:
            for item in items:
                if checkpoint.is_complete:
                    break
                if item.index in checkpoint.timings or model.has_seen_prompt(item.build_request()):
                    continue
                has_sent_requests = True
                cached_response = table.responses[item.index]
                reply = self._send_item(model, item, "sequential", stops_loops=False)
                if not reply:
                    break
                if cached_response:
                    cache_matches.append(_matches_cached_reply(reply, cached_response.reply))
                if timing := Timing.from_reply(reply):
                    checkpoint.add_timing(item.index, timing, monitor.read_usage())
                    update(len(checkpoint.timings))
        if 2 * sum(cache_matches) < len(cache_matches):  # the server has changed in a way that it does not report
            table.discard_cached_responses()
        return has_sent_requests

    def _send_items(self, items: Sequence[WorkItem], *, is_isolated: bool) -> None:
        model = self._load_untimed_model(single_slot=is_isolated) if items else None
        if not model:
            return
        mode: RequestMode = "isolated" if is_isolated else self._get_request_mode(model)
        stops_loops = self.policy.stops_loops and not is_isolated
        label = f"{self.cell} in isolation" if is_isolated else str(self.cell)
        with self._context.progress.show_bar(label, len(items)) as update:
            for finished_count, item in enumerate(items, start=1):
                if not self._send_item(model, item, mode, stops_loops):
                    break
                update(finished_count)

    def _get_request_mode(self, model: LoadedModel) -> RequestMode:
        return "sequential" if self._is_in_order and model.slot_count == 1 else "unordered"

    def _send_item(self, model: LoadedModel, item: WorkItem, mode: RequestMode, stops_loops: bool) -> Reply | None:
        """Return the final reply to `item`, or None after setting `failure`."""
        request = item.build_request(isolated=mode == "isolated", stops_loops=stops_loops)
        try:
            start_time = self._estimator.clock()
            first_reply = model.generate_reply(request)
            self._estimator.add_reply(first_reply, self._estimator.clock() - start_time)
            return self._table.complete_attempt(model, item, first_reply, mode)
        except RunError as error:
            self.failure = Failure.from_error(error, "generate", item.sample.id)
            return None


def _matches_cached_reply(reply: Reply, cached_reply: Reply) -> bool:
    if cached_reply.was_stopped:
        return reply.text.startswith(cached_reply.text)
    return reply.text == cached_reply.text
