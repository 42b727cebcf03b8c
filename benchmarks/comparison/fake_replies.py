"""The fake server's output: replies with each task's format and length, built from the words of the prompt."""

import hashlib
import itertools
import json
import re
import zlib

from .gpu_model import REPLY_TOKEN_COUNTS

_EMBEDDING_DIMENSION = 384


def _detect_task(system_prompt, user_prompt):
    """Return the task of `system_prompt` and `user_prompt`, by keywords that every harness's prompts contain."""
    for task in ("memories", "entities"):
        if f'"{task}"' in system_prompt:
            return task
    if "room" in system_prompt.lower():
        return "closed" if "rooms:" in user_prompt.lower() else "open"
    return "calibration"


def _build_reply_text(task, user_prompt):
    """Return a reply in the format of `task`. It depends on `user_prompt`, so each reply needs its own embedding."""
    words = re.findall(r"\w{4,}", user_prompt) or ["nothing"]
    start_index = zlib.crc32(user_prompt.encode())

    def join_words(offset, word_count, separator=" "):
        return separator.join(words[(start_index + offset + index) % len(words)] for index in range(word_count))

    if task == "entities":
        return json.dumps({task: [{"name": join_words(2 * index, 2), "type": "person"} for index in range(6)]})
    if task == "memories":
        return json.dumps({task: [{"type": "fact", "content": join_words(5 * index, 10)} for index in range(3)]})
    return join_words(0, 1 if task == "calibration" else 3, "-").lower()


def build_reply_tokens(system_prompt, user_prompt):
    """Return the reply to `system_prompt` and `user_prompt`, split into its task's number of tokens."""
    task = _detect_task(system_prompt, user_prompt)
    text = _build_reply_text(task, user_prompt)
    token_count = REPLY_TOKEN_COUNTS[task]
    offsets = [len(text) * index // token_count for index in range(token_count + 1)]
    return [text[start:end] for start, end in itertools.pairwise(offsets)]


def compute_embedding(text):
    """Return a deterministic pseudorandom vector for `text`."""
    digest = hashlib.shake_128(text.encode()).digest(_EMBEDDING_DIMENSION)
    return [byte - 127.5 for byte in digest]
