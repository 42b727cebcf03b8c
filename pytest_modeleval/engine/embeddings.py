"""Cosine similarity between texts, with cached embeddings."""

from collections.abc import Sequence

lazy import numpy as np
lazy from numpy.typing import NDArray

from pytest_modeleval.backends.embedders import Embedder
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.hashing import compute_cache_key
from pytest_modeleval.storage.cache import Cache


class EmbeddingCache:
    """Embeds texts with `embedder` and writes the vectors to `store`, if any. It reads `store` if `allows_reads`."""

    def __init__(self, embedder: Embedder, store: Cache | None, *, allows_reads: bool) -> None:
        self.embedder = embedder
        self._store = store if embedder.signature else None
        self._allows_reads = allows_reads
        self._scope = compute_cache_key(embedder.signature).hex()
        self._vectors: dict[str, NDArray[np.float32]] = {}

    def prefetch_embeddings(self, texts: Sequence[str]) -> None:
        """Replace the vectors in memory with those of `texts`."""
        keys = {text: compute_cache_key(self._scope, text) for text in texts}
        self._vectors = {}
        if self._store and self._allows_reads:
            for text, key in keys.items():
                if data := self._store.get(key):
                    self._vectors[text] = np.frombuffer(data, np.float32)
        if missing_texts := [text for text in keys if text not in self._vectors]:
            self._vectors |= zip(missing_texts, self._embed_texts(missing_texts), strict=True)
            if self._store:
                self._store.put(*((keys[text], self._vectors[text].tobytes()) for text in missing_texts))

    def compute_similarity(self, left: Sequence[str], right: Sequence[str]) -> list[list[float]]:
        """Return the cosine similarities, with a row for each text in `left` and a column for each in `right`."""
        texts = [*left, *right]
        if not all(text in self._vectors for text in texts):
            self.prefetch_embeddings(texts)
        vectors = np.array([self._vectors[text] for text in texts], np.float64)
        vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
        # Rounded, so that floating-point error does not decide a comparison with a threshold.
        return list(np.round(vectors[: len(left)] @ vectors[len(left) :].T, 6).tolist())

    def _embed_texts(self, texts: list[str]) -> NDArray[np.float32]:
        # A model can generate a lone surrogate, which no tokenizer accepts.
        valid_texts = [text.encode(errors="replace").decode() for text in texts]
        vectors = np.asarray(self.embedder.embed_texts(valid_texts), np.float32)
        norms = np.linalg.norm(vectors, axis=-1)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.all(np.isfinite(norms) & (norms > 0)):
            raise RunError("the embedder did not give a usable vector for every text; check --modeleval-embed-model")
        return vectors
