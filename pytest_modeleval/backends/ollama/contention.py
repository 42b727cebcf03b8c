"""Detect other models on the same Ollama server, and the evictions and reloads that sharing it causes."""

import math
import threading
from collections.abc import Mapping

from pytest_modeleval.backends.servers.ollama_client import ModelEntry, get_seconds_until_expiry
from pytest_modeleval.core.formatting import format_count
from pytest_modeleval.core.model_names import normalize_tag

_MIN_RELOAD_SECONDS = 0.25


class ContentionMonitor:
    """Collect contention warnings for the model `tag`. All methods are thread-safe."""

    def __init__(self, tag: str) -> None:
        self._tag = normalize_tag(tag)
        self._lock = threading.Lock()
        self._initial_models: dict[str, ModelEntry] = {}
        self._other_tags: set[str] = set()
        self._evicted_tags: list[str] = []
        self._min_wait_seconds = math.inf
        self._reload_count = 0

    def record_initial_models(self, loaded_models: Mapping[str, ModelEntry]) -> None:
        """Record the `loaded_models` of /api/ps just before this model is loaded."""
        with self._lock:
            self._initial_models = {tag: entry for tag, entry in loaded_models.items() if tag != self._tag}

    def record_loaded_models(self, loaded_models: Mapping[str, ModelEntry]) -> None:
        """Record the current `loaded_models`. An initial model that is absent before its expiry was evicted."""
        with self._lock:
            self._other_tags |= loaded_models.keys() - {self._tag}
            self._evicted_tags = [
                tag
                for tag, entry in self._initial_models.items()
                if tag not in loaded_models and get_seconds_until_expiry(entry) > 0
            ]

    def set_reference_wait(self, wait_seconds: float) -> None:
        """Set `wait_seconds` as the time that a request waits for this model when it is already loaded."""
        with self._lock:
            self._min_wait_seconds = wait_seconds

    def detect_reload(self, wait_seconds: float) -> bool:
        """Record a request's `wait_seconds`, and return whether the model was reloaded for it.

        Ollama reports some load time for every request, so only an increase indicates a reload.
        """
        with self._lock:
            self._min_wait_seconds = min(self._min_wait_seconds, wait_seconds)
            was_reloaded = wait_seconds > 2 * self._min_wait_seconds + _MIN_RELOAD_SECONDS
            if was_reloaded:
                self._reload_count += 1
            return was_reloaded

    def pop_warnings(self, has_timed_requests: bool) -> list[str]:
        """Return the warnings since the last call. Reloads are reported only if `has_timed_requests`."""
        warnings = []
        with self._lock:
            if self._other_tags:
                warnings.append(f"the device was shared with {', '.join(sorted(self._other_tags))}")
            if self._evicted_tags:
                evicted_tags = ", ".join(sorted(self._evicted_tags))
                warnings.append(f"Ollama evicted {evicted_tags} from memory while this model ran")
            if self._reload_count and has_timed_requests:
                requests = format_count(self._reload_count, "request")
                warnings.append(f"{requests} waited for Ollama to load the model again, and gave no timing")
            self._other_tags.clear()
            self._reload_count = 0
        return warnings
