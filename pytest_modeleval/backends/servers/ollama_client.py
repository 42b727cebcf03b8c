"""A client for the Ollama endpoints that list, pull, create and unload models."""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.core.errors import RunError, find_closest_match
from pytest_modeleval.core.model_names import normalize_tag
from pytest_modeleval.system.progress import Progress

#: The version that an Ollama built from source reports.
SOURCE_BUILD_VERSION = (0, 0, 0)
_MIN_VERSION = (0, 12, 6)  # the first with `truncate` and `shift`
_UNLOAD_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.05

#: One model in the response of /api/tags or /api/ps.
type ModelEntry = dict[str, Any]


class OllamaClient:
    """Manage the models of the Ollama server that `http` connects to."""

    def __init__(self, http: HttpClient) -> None:
        self.http = http

    def get_version(self) -> str | None:
        """Return the version that the server reports."""
        return self.http.request_json("/api/version").get("version")

    def require_supported_version(self) -> None:
        """Raise RunError if the server is too old to disable truncation. A build from source is accepted."""
        version = self.get_version()
        if SOURCE_BUILD_VERSION < parse_version(version) < _MIN_VERSION:
            raise RunError(
                f"Ollama {version} silently truncates a prompt or a reply that exceeds the context; "
                f"upgrade it to {'.'.join(map(str, _MIN_VERSION))} or newer"
            )

    def list_installed_models(self) -> dict[str, ModelEntry]:
        """Return the models in the server's store, by normalized tag."""
        return self._list_models("/api/tags")

    def list_loaded_models(self) -> dict[str, ModelEntry]:
        """Return the models in the server's memory, by normalized tag."""
        return self._list_models("/api/ps")

    def _list_models(self, path: str) -> dict[str, ModelEntry]:
        return {normalize_tag(entry["name"]): entry for entry in self.http.request_json(path).get("models") or ()}

    def describe_missing_model(self, tag: str) -> str:
        """Return a message that `tag` is not installed, with the closest installed tag."""
        installed_tags = [entry["name"] for entry in self.list_installed_models().values()]
        match = find_closest_match(normalize_tag(tag), installed_tags, cutoff=0)
        return f"Ollama has no model {tag}" + (f" (the nearest installed tag is {match})" if match else "")

    def show_model(self, tag: str, **options: bool) -> dict[str, Any]:
        """Return the response of /api/show for `tag`. `options` are further fields of the request."""
        return self.http.request_json("/api/show", {"model": tag, **options})

    def pull_model(self, tag: str, progress: Progress, check_size: Callable[[int], None]) -> None:
        """Download `tag`. `check_size` receives the remaining bytes of each layer, and may raise to abort."""
        events = self.http.stream_json("/api/pull", {"model": tag})
        layer_digest = event = None
        with contextlib.closing(events), contextlib.ExitStack() as layer_bar:
            for event in events:
                if not (layer_bytes := event.get("total")):
                    continue
                completed_bytes = event.get("completed", 0)
                if event.get("digest") != layer_digest:
                    layer_digest = event.get("digest")
                    check_size(layer_bytes - completed_bytes)
                    layer_bar.close()
                    update = layer_bar.enter_context(progress.show_bar(f"pulling {tag}", layer_bytes, in_bytes=True))
                update(completed_bytes)
        _require_success(event, "the download")

    def create_model(self, tag: str, files: Mapping[str, Path], quantization: str | None = None) -> None:
        """Upload `files`, which are keyed by name, and create `tag` from them, quantized if `quantization` is set."""
        digests = {}
        for name, path in files.items():
            with path.open("rb") as file:
                digests[name] = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
                file.seek(0)
                self.http.upload_file(f"/api/blobs/{digests[name]}", file)
        events = list(self.http.stream_json("/api/create", {"model": tag, "files": digests, "quantize": quantization}))
        _require_success(events[-1] if events else None, "the import")

    def unload_model(self, tag: str) -> bool:
        """Unload `tag`, and return whether it left /api/ps. Ollama responds before the runner exits, so this polls."""
        with contextlib.suppress(RunError):
            self.http.request_json("/api/generate", {"model": tag, "keep_alive": 0, "stream": False})
            deadline = time.monotonic() + _UNLOAD_TIMEOUT_SECONDS
            while (is_loaded := normalize_tag(tag) in self.list_loaded_models()) and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL_SECONDS)
            return not is_loaded
        return False

    def restore_model(self, entry: ModelEntry) -> None:
        """Load a model with the context length and the expiry of its earlier /api/ps `entry`. A reload resets both."""
        with contextlib.suppress(RunError, KeyError):
            if (seconds := get_seconds_until_expiry(entry)) > 0:
                body = {"model": entry["name"], "messages": [], "stream": False, "keep_alive": seconds}
                self.http.request_json("/api/chat", body | {"options": {"num_ctx": entry["context_length"]}})


def parse_version(version: object) -> tuple[int, ...]:
    """Return the major, minor and patch numbers of `version`."""
    return tuple(map(int, re.findall(r"\d+", str(version))[:3]))


def get_seconds_until_expiry(entry: ModelEntry) -> int:
    """Return the seconds until Ollama unloads the model of the /api/ps `entry`, or 0 if it has no valid expiry."""
    with contextlib.suppress(KeyError, ValueError):
        return int((datetime.fromisoformat(entry["expires_at"]) - datetime.now(UTC)).total_seconds())
    return 0


def get_weights_path(show_response: Mapping[str, Any]) -> str | None:
    """Return the path of the GGUF on the server, or the name of an MLX model, from `show_response`."""
    match = re.search(r"^FROM (.+)$", show_response.get("modelfile", ""), re.MULTILINE)
    return match[1] if match else None


def get_prompt_template(show_response: Mapping[str, Any]) -> str | None:
    """Return the template in `show_response`, with the name of the built-in renderer that newer models use instead."""
    renderer_lines = re.findall(r"^RENDERER .*", show_response.get("modelfile", ""), re.MULTILINE)
    return "\n".join([show_response.get("template", ""), *renderer_lines]) or None


def lacks_chat_template(show_response: Mapping[str, Any]) -> bool:
    """Return whether `show_response` has Ollama's placeholder template, which drops the system prompt and the roles."""
    return (get_prompt_template(show_response) or "").strip() == "{{ .Prompt }}"


def _require_success(last_event: Mapping[str, Any] | None, operation: str) -> None:
    if not last_event or last_event.get("status") != "success":
        raise RunError(f"{operation} ended before it was complete; run again to retry")
