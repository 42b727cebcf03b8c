"""Sends a scorer's prompts to the judge model, and caches the verdicts."""

import copy
from collections.abc import Mapping
from typing import Any

from pytest_modeleval.backends.http.errors import ServerError
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import ModelevalError, RunError
from pytest_modeleval.core.redaction import get_redacted_message
from pytest_modeleval.core.results import JUDGE_FAILED
from pytest_modeleval.engine.model_manager import ModelManager
from pytest_modeleval.engine.requests import make_request
from pytest_modeleval.scorers.base import Messages, Scorer
from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.storage.response_cache import ModelInfo, RequestMode, ResponseCache

DEFAULT_JUDGE_MAX_TOKENS = 512
_PERMANENT_STATUS_CODES = (401, 403, 404)


class JudgeClient:
    """One cell's access to the judge `candidate`, which is fetched now and loaded when a verdict is not cached.

    `store` is None for a private task.
    """

    def __init__(self, candidate: Candidate, settings: Settings, models: ModelManager, store: Cache | None) -> None:
        self._candidate = candidate
        self._settings = settings
        self._models = models
        self._store = store
        self._model_info = models.fetch_judge(candidate)
        self._reusable_modes: tuple[RequestMode, ...] = ("isolated",)
        self._uncommitted_verdicts: list[tuple[ResponseCache, bytes, Reply]] = []
        self._has_passed_controls = False
        #: The judge's digest or served name, once it has been used.
        self.digest: str | None = None

    def check_control_cases(self, scorer: Scorer) -> None:
        """Raise a `RunError` unless the judge grades the control cases of `scorer` correctly.

        A very small model gives every reply the same grade in a valid format.
        """
        if self._has_passed_controls:
            return
        for reply_text, expected_score in scorer.control_scores.items():
            if scorer.score_control(reply_text, self.request_verdict) != expected_score:
                cause = f"it misgraded {reply_text!r}, the reply in an easy control case; choose a stronger one"
                self._models.disable_judge(RunError(cause).with_redacted_message())
                raise RunError(f"{JUDGE_FAILED}{cause}")
        self._has_passed_controls = True
        self.commit_verdicts()

    def request_verdict(self, messages: Messages, schema: Mapping[str, Any] | None) -> str:
        """Return the judge's reply to `messages`, constrained to `schema`. It is empty if the reply is unusable."""
        # The `max_tokens` of `defaults` is sized for the tasks' answers, and could truncate every verdict.
        max_tokens = self._candidate.options.max_tokens or DEFAULT_JUDGE_MAX_TOKENS
        try:
            model_info, reply = self._get_reply(make_request(self._candidate, messages, max_tokens, False, schema))
        except ModelevalError as error:
            if isinstance(error, ServerError) and error.status in _PERMANENT_STATUS_CODES:
                self._models.disable_judge(error)
            redacted_message = get_redacted_message(error) if isinstance(error, RunError) else error
            judge_error = RunError(f"{JUDGE_FAILED}{error}")
            raise judge_error.with_redacted_message(f"{JUDGE_FAILED}{redacted_message}") from None
        self.digest = model_info.identity.digest or reply.model
        if reply.outcome == "too_long":
            raise RunError(
                f"a prompt and its reply do not fit the judge's context; raise num_ctx for {model_info.identity.tag}"
            ).with_redacted_message()
        return reply.text if reply.outcome == "ok" else ""

    def commit_verdicts(self) -> None:
        """Cache the verdicts since the last call. An unreadable one is never committed, so that a rerun replaces it."""
        while self._uncommitted_verdicts:
            cache, key, reply = self._uncommitted_verdicts.pop()
            cache.put_entry(key, reply, "isolated")

    def disable_cache_reads(self) -> None:
        """Request all later verdicts again, as the recheck requires."""
        self._reusable_modes = ()

    def _get_reply(self, request: Request) -> tuple[ModelInfo, Reply]:
        """Isolate the request where the server allows it, so that its verdict does not depend on earlier ones."""
        if not self._model_info:
            _, self._model_info = self._models.load_judge(self._candidate)
        cache = self._open_cache(self._model_info)
        key = cache.compute_key(request)
        if entry := cache.get_entry(key, self._reusable_modes):
            return self._model_info, entry.reply
        model, self._model_info = self._models.load_judge(self._candidate)
        if self._model_info is not cache.model_info:
            cache = self._open_cache(self._model_info)
            key = cache.compute_key(request)
        reply = model.generate_reply(copy.replace(request, isolated=not model.identity.cloud))
        self._uncommitted_verdicts.append((cache, key, reply))
        return self._model_info, reply

    def _open_cache(self, model_info: ModelInfo) -> ResponseCache:
        return ResponseCache(self._store, self._settings, self._candidate, model_info)
