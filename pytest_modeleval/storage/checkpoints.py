"""The timings and memory usage of an unfinished cell, stored so that a resumed run need not measure them again."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.hashing import compute_cache_key
from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.system.memory_monitor import MemoryUsage


class Timing(NamedTuple):
    """The latency metrics of one request."""

    ttft_ms: float | None
    tps: float | None
    e2e_ms: float

    @classmethod
    def from_reply(cls, reply: Reply) -> Self | None:
        """Return the timing of `reply`, or None if it has none."""
        return None if reply.e2e_ms is None else cls(reply.ttft_ms, reply.tps, reply.e2e_ms)


class TimingCheckpoint:
    """The state of one cell's latency phase. It is restored from `store` and written back after each change.

    `key` identifies the run, the cell and the model. `sample_ids` and `request_keys` identify the requests that can be
    timed, and `target_count` is the number of timings to take. `store` is None for a private task.
    """

    def __init__(
        self,
        store: Cache | None,
        key: bytes,
        sample_ids: Sequence[str],
        request_keys: Sequence[bytes],
        target_count: int,
    ) -> None:
        self._store = store
        self._key = key
        self._sample_ids = sample_ids
        self._request_keys = request_keys
        self._target_count = target_count
        self._has_ended = False
        #: By index in `sample_ids`.
        self.timings: dict[int, Timing] = {}
        self.memory: MemoryUsage | None = None
        #: Contention while the timings were taken.
        self.warnings: list[str] = []
        if store and (data := store.get(key)):
            memory_fields, self._has_ended, self.warnings = json.loads(data)
            self.memory = MemoryUsage(**memory_fields)
            for index in range(len(sample_ids)):
                if timing_data := store.get(self._compute_timing_key(index)):
                    self.timings[index] = Timing(*json.loads(timing_data))
        self._restored_memory = self.memory

    @property
    def is_complete(self) -> bool:
        """Whether the cell needs no more timed requests."""
        return self._has_ended or len(self.timings) >= self._target_count

    def discard_timings(self) -> None:
        """Restart the latency phase from the first sample."""
        self.timings = {}
        self._has_ended = False

    def add_timing(self, index: int, timing: Timing, memory: MemoryUsage) -> None:
        """Store the `timing` of the sample at `index`, and the `memory` usage so far."""
        self.timings[index] = timing
        self.memory = memory.merge_peaks(self._restored_memory)
        self._save_state((self._compute_timing_key(index), json.dumps(timing).encode()))

    def mark_complete(self, memory: MemoryUsage, *, has_sent_requests: bool) -> None:
        """End the latency phase. Unless `has_sent_requests`, the peaks in `memory` are too low and are dropped."""
        self._has_ended = True
        if has_sent_requests:
            self.memory = memory.merge_peaks(self._restored_memory)
        else:
            self.memory = self._restored_memory or memory.drop_peaks()
        self._save_state()

    def add_warnings(self, warnings: Sequence[str]) -> None:
        """Store `warnings` about the timings, so that a resumed run reports them too."""
        if new_warnings := [warning for warning in warnings if warning not in self.warnings]:
            self.warnings += new_warnings
            self._save_state()

    def _save_state(self, *other_entries: tuple[bytes, bytes]) -> None:
        if self._store and self.memory:
            state = [vars(self.memory), self._has_ended, self.warnings]
            self._store.put((self._key, json.dumps(state).encode()), *other_entries)

    def _compute_timing_key(self, index: int) -> bytes:
        return compute_cache_key(self._key.hex(), self._sample_ids[index], self._request_keys[index].hex())
