"""Derive a model's completeness, eligibility and configuration from its results in the mobile set."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_modeleval.analysis.ranking import group_by_model
from pytest_modeleval.core.extras import Admission
from pytest_modeleval.core.results import Result, format_task_name
from pytest_modeleval.suites.mobile.protocol import COMPONENTS, SUITE_NAME


def group_mobile_results(rows: Iterable[Result]) -> dict[str, list[Result]]:
    """Return those of `rows` that belong to the mobile set, by model tag."""
    return group_by_model(filter(_is_mobile_result, rows))


def get_missing_score_reason(rows: Sequence[Result]) -> str | None:
    """Return why `rows`, which are of one model, give no overall score, or None if they give one."""
    measured_rows = {format_task_name(row): row for row in rows if row.accuracy is not None}
    if missing_names := [name for component in COMPONENTS for name in component.cells if name not in measured_rows]:
        return f"because it lacks {', '.join(missing_names)}"
    if len({row.digest for row in measured_rows.values()}) > 1:
        return "because its components come from different weights"
    return None


def get_admission(rows: Iterable[Result]) -> Admission | None:
    """Return the memory requirement that `rows` record. If one tag had several weights, return that of the largest."""
    admissions = filter(None, (row.typed_extras.admission for row in rows))
    return max(admissions, key=lambda admission: admission.weights_bytes, default=None)


def is_too_large(rows: Iterable[Result]) -> bool:
    """Return whether `rows` show that their model exceeds the memory limit."""
    admission = get_admission(rows)
    return admission is not None and admission.eligible is False


def format_context_size(row: Result) -> str:
    """Return the context size that was requested for `row`, such as "16K", or "-" if it is not recorded."""
    token_count = row.typed_extras.window
    if token_count is None:
        return "-"
    return str(token_count) if token_count % 1024 else f"{token_count // 1024}K"


def format_reasoning(row: Result) -> str:
    """Return the reasoning setting of `row`: "on", "off" or an effort level."""
    reasoning = row.typed_extras.reasoning
    if isinstance(reasoning, str):
        return reasoning
    return "on" if reasoning else "off"


def label_configurations(rows: Sequence[Result]) -> list[Result]:
    """Return `rows`, with "TAG (CONFIGURATION)" as the tag of each model that ran the set in several configurations."""
    ambiguous_models = {
        model
        for model, model_rows in group_mobile_results(rows).items()
        if len(set(map(_format_configuration, model_rows))) > 1
    }
    return [
        replace(row, model_tag=f"{row.model_tag} ({_format_configuration(row)})")
        if row.model_tag in ambiguous_models and _is_mobile_result(row)
        else row
        for row in rows
    ]


def remove_configuration_label(model_tag: str) -> str:
    """Return `model_tag` without the suffix that `label_configurations` adds."""
    return model_tag.partition(" (")[0]


def _is_mobile_result(row: Result) -> bool:
    return row.typed_extras.suite == SUITE_NAME


def _format_configuration(row: Result) -> str:
    context_size = format_context_size(row)
    return f"{context_size}, reasoning {format_reasoning(row)}" if row.typed_extras.reasoning else context_size
