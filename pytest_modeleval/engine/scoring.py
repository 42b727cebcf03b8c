"""Scores a cell's responses, with the embedder or the judge that its scorer needs."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Sequence

from pytest_modeleval.core.chat import Message, Reply
from pytest_modeleval.core.errors import Failure, RunError
from pytest_modeleval.engine.embeddings import EmbeddingCache
from pytest_modeleval.engine.judge import JudgeClient
from pytest_modeleval.engine.records import FinishedCell, Response, WorkItem
from pytest_modeleval.scorers.base import Score, ScoringContext, UnparsableReplyError
from pytest_modeleval.system.progress import Progress
from pytest_modeleval.tasks.base import Row
from pytest_modeleval.tasks.discovery import Dataset

SCORING_BATCH_SIZE = 256


class ReplyScorer:
    """Scores replies to the samples of `dataset`. Pass `embeddings` or `judge` if its scorer needs them."""

    def __init__(
        self, dataset: Dataset, embeddings: EmbeddingCache | None = None, judge: JudgeClient | None = None
    ) -> None:
        self._task = dataset.task
        self.embeddings = embeddings
        self.judge = judge
        self._context = ScoringContext(language=dataset.language)
        if embeddings:
            self._context = copy.replace(self._context, compute_similarity=embeddings.compute_similarity)
        if judge:
            self._context = copy.replace(self._context, call_judge=judge.request_verdict)

    def prefetch_embeddings(self, rows_and_replies: Iterable[tuple[Row, Reply]]) -> None:
        """Embed in one call all texts that scoring `rows_and_replies` needs. A dry run of the scorer collects them."""
        if not self.embeddings:
            return
        texts: list[str] = []

        def collect_texts(left: Sequence[str], right: Sequence[str]) -> list[list[float]]:
            texts.extend((*left, *right))
            return [[0.0] * len(right) for _ in left]

        dry_run_context = copy.replace(self._context, compute_similarity=collect_texts)
        with contextlib.suppress(RunError):  # `score_reply` raises it again, where the sample is known
            for row, reply in rows_and_replies:
                self._apply_scorer(row, reply, dry_run_context)
            self.embeddings.prefetch_embeddings(texts)

    def score_reply(self, row: Row, messages: Sequence[Message], reply: Reply) -> tuple[Reply, Score]:
        """Return `reply` with its final outcome, and its score. `messages` are the prompt for `row`."""
        reply, score = self._apply_scorer(row, reply, copy.replace(self._context, messages=messages))
        if self.judge:
            self.judge.commit_verdicts()
        return reply, score

    def get_digests(self) -> dict[str, str | None]:
        """Return the extras that identify the embedder and the judge."""
        return {
            "embedder_digest": self.embeddings.embedder.digest if self.embeddings else None,
            "judge_digest": self.judge.digest if self.judge else None,
        }

    def _apply_scorer(self, row: Row, reply: Reply, context: ScoringContext) -> tuple[Reply, Score]:
        if reply.outcome == "ok" and not reply.text.strip():
            return copy.replace(reply, outcome="empty"), Score(0.0)
        is_usable_although_truncated = reply.outcome == "out_of_tokens" and self._task.scores_truncated_replies
        if reply.outcome != "ok" and not (is_usable_although_truncated and reply.text.strip()):
            return reply, Score(0.0)
        try:
            return reply, self._task.score_reply(row, reply.text, context)
        except UnparsableReplyError:
            return copy.replace(reply, outcome="unparsable"), Score(0.0)
        except TimeoutError:
            raise RunError("a regular expression timed out on a reply; simplify it").with_redacted_message() from None


def score_responses(finished: FinishedCell, scorer: ReplyScorer, progress: Progress) -> FinishedCell:
    """Return `finished` with a score for each response, or with a failure and the scores up to that point.

    Call this after the cell's last request, so that no embedder or judge runs during a timed request.
    """
    measurement = finished.measurement
    if not measurement or (finished.failure and scorer.judge):  # verdicts would be wasted on a cell with no accuracy
        return finished
    responses = list(measurement.responses)
    unscored_count = sum(response is not None and response.score is None for response in responses)
    unscored = (
        (item, response)
        for item, response in zip(measurement.requests.items, measurement.responses, strict=True)
        if response and response.score is None
    )
    failure = None
    current_item: WorkItem | None = None
    try:
        if scorer.judge:
            scorer.judge.check_control_cases(finished.cell.dataset.task.scorer)
        with (
            scorer.embeddings.embedder.keep_loaded() if scorer.embeddings else contextlib.nullcontext(),
            progress.show_bar(f"scoring {finished.cell}", unscored_count) as update,
        ):
            scored_count = 0
            for chunk in itertools.batched(unscored, SCORING_BATCH_SIZE, strict=False):
                scorer.prefetch_embeddings((item.sample.row, response.reply) for item, response in chunk)
                for current_item, response in chunk:
                    responses[current_item.index] = _score_response(scorer, current_item, response)
                    scored_count += 1
                    update(scored_count)
            current_item = None
    except RunError as error:
        failure = Failure.from_error(error, "score", current_item.sample.id if current_item else None)
    scored_measurement = copy.replace(measurement, responses=responses)
    return copy.replace(finished, measurement=scored_measurement, failure=finished.failure or failure)


def _score_response(scorer: ReplyScorer, item: WorkItem, response: Response) -> Response:
    reply, score = scorer.score_reply(item.sample.row, item.messages, response.reply)
    return Response(reply=reply, request_mode=response.request_mode, is_cached=response.is_cached, score=score)
