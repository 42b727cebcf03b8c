"""A relative estimate of a cell's duration. It orders the models, so it must be the same on every worker."""

import re

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.chat import THINKING_TOKENS
from pytest_modeleval.engine.cells import Cell

# For four bits per weight and a small context.
_MIB_PER_BILLION_PARAMETERS = 625
_SIZE_IN_TAG_PATTERN = re.compile(r"(?P<number>\d+(?:\.\d+)?)(?P<unit>[bm])(?![a-z])")


def estimate_cost(cell: Cell, dataset_size: int, repeats: int | None) -> float:
    """Return attempts times output tokens times billions of parameters. `repeats` is the option's value."""
    candidate, task = cell.candidate, cell.dataset.task
    sample_count = min(dataset_size, candidate.samples or dataset_size)
    max_tokens = candidate.options.max_tokens or task.context_tokens or task.max_tokens or task.fallback_max_tokens
    if candidate.think:
        max_tokens += THINKING_TOKENS
    return sample_count * task.get_repeat_count(repeats) * max_tokens * _estimate_size_b(candidate)


def _estimate_size_b(candidate: Candidate) -> float:
    if candidate.size_b:
        return candidate.size_b
    if candidate.expected_vram_mb:
        return candidate.expected_vram_mb / _MIB_PER_BILLION_PARAMETERS
    size = _SIZE_IN_TAG_PATTERN.search(candidate.tag.lower())
    if not size:
        return 1
    return float(size["number"]) / (1000 if size["unit"] == "m" else 1)
