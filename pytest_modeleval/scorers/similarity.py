"""The `similarity` scorer, which compares the meaning of texts with an embedding model."""

from typing import override

from pydantic import Field

from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.normalization import normalize_label


class EmbeddingSimilarity(Scorer):
    """Scores the cosine similarity to the closest label, at least 0. With `threshold`, scores 1 or 0 instead."""

    name = "similarity"
    needs_embedder = True
    threshold: float | None = Field(None, gt=0, le=1)

    @override
    def score(self, reply: str, label: list[str], context: ScoringContext) -> Score:
        answer = normalize_label(reply)
        if not answer:
            raise UnparsableReplyError
        labels = list(map(normalize_label, label))
        is_exact_match = answer in labels
        similarity = 1.0 if is_exact_match else max(0.0, *context.compute_similarity([answer], labels)[0])
        details = {"exact_match": is_exact_match}
        if self.threshold:
            return Score(float(similarity >= self.threshold), {**details, "similarity": similarity})
        return Score(similarity, details)
