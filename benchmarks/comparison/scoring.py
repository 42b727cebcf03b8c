"""Score another harness's replies with pytest-modeleval's scorers and embedder, as a process that can be timed.

Usage: python -m comparison.scoring DATASETS REPLIES.json SCORES.json
"""

import json
import sys
from pathlib import Path
from statistics import fmean

from pytest_modeleval.backends.embedders import LocalEmbedder
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Reply
from pytest_modeleval.engine.embeddings import EmbeddingCache
from pytest_modeleval.engine.scoring import ReplyScorer
from pytest_modeleval.system.progress import Progress
from pytest_modeleval.tasks.discovery import Dataset

from .workload import EMBED_MODEL, TASKS, load_english_samples


def _compute_accuracy(datasets_directory, cell, texts_by_id, embeddings):
    """Return the mean score of `texts_by_id` on `cell` in `datasets_directory`, with `embeddings` if it needs them."""
    task = TASKS[cell]
    dataset = Dataset(task, "en", datasets_directory / task.name)
    scorer = ReplyScorer(dataset, embeddings if task.scorer.needs_embedder else None)
    samples = load_english_samples(datasets_directory, cell)
    rows_and_replies = [(sample.row, Reply(texts_by_id[sample.id])) for sample in samples]
    scorer.prefetch_embeddings(rows_and_replies)
    scores = []
    for row, reply in rows_and_replies:
        _, score = scorer.score_reply(row, task.build_messages(row), reply)
        scores.append(score.value)
    return fmean(scores)


def main(datasets_directory, replies_path, scores_path):
    """Score the replies in `replies_path` on `datasets_directory`, and write each cell's accuracy to `scores_path`."""
    replies = json.loads(replies_path.read_text())
    embeddings = None
    if any(TASKS[cell].scorer.needs_embedder for cell in replies):
        settings = Settings(candidates="unused", datasets=datasets_directory, embed_model=EMBED_MODEL, offline=True)
        embedder = LocalEmbedder(settings, Progress(sys.stderr))
        embeddings = EmbeddingCache(embedder, store=None, allows_reads=False)
    accuracies = [_compute_accuracy(datasets_directory, cell, texts, embeddings) for cell, texts in replies.items()]
    scores_path.write_text(json.dumps(accuracies))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
