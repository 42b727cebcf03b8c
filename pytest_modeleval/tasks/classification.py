"""The base class of the tasks whose answer is one label."""

from collections.abc import Sequence
from typing import Any, override

from pytest_modeleval.core.results import Attempt
from pytest_modeleval.scorers.base import Scorer
from pytest_modeleval.scorers.normalization import normalize_label
from pytest_modeleval.scorers.text import Exact
from pytest_modeleval.tasks.base import Row, Task, count_correct


def is_listed(label: str, choices: Sequence[str]) -> bool:
    """Return whether `label` equals one of `choices` after normalization."""
    return normalize_label(label) in map(normalize_label, choices)


class ClassificationTask[RowT: Row](Task[RowT]):
    """A task whose reply is one label. Prompts list the choices without bullets, which small models would copy."""

    fallback_max_tokens = 64
    scorer: Scorer = Exact()

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return count_correct(attempts)
