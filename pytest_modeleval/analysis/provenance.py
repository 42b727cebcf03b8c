"""Describe what produced a result (weights, server, settings, prompts, scorer), and how two results differ in that."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_modeleval.core.results import Result

ACCELERATOR, SERVER_BUILD = "accelerator", "server build"
_SERVER_VERSION = "server version"
# The two builds of the llama.cpp commit that we install. conda-forge's is built outside llama.cpp's git
# history, so its version has the build number 0 or 1 and an unrelated hash.
_CONDA_BUILD_PATTERN, _RELEASE_BUILD_PATTERN = re.compile(r"b[01]-\w+"), re.compile(r"b9222-\w+")
_FULL_DIGEST_LENGTH, _SHORT_DIGEST_LENGTH = 64, 12

# Each of these maps a column, or a key of the extras, to its label in messages.
_COLUMN_LABELS = {"digest": "weights digest", "backend": "backend", "server_version": _SERVER_VERSION}
_EXTRAS_LABELS = {"template_hash": "template", "accelerator": ACCELERATOR}
_SCORER_LABELS = {
    "scorer": "scorer",
    "embedder": "embedder",
    "embedder_digest": "embedder's digest",
    "judge": "judge",
    "judge_digest": "judge's digest",
}
_TASK_KEYS = ("listed_in", "metric", "private", "suite", "window", "reasoning", "admission")


def describe_provenance(row: Result) -> dict[str, Any]:
    """Return the provenance of `row` as a baseline stores it.

    It is equal for two runs of one model on one kind of machine. The values are copied from the raw extras, so that
    validation cannot change the bytes of a baseline file.
    """
    columns = {name: getattr(row, name) for name in _COLUMN_LABELS}
    extras = {key: row.extras[key] for key in (*_EXTRAS_LABELS, *_SCORER_LABELS, *_TASK_KEYS) if key in row.extras}
    return {**columns, **extras, "settings": _get_settings(row)}


def is_third_party_result(row: Result) -> bool:
    """Return whether `row` comes from another harness, and therefore from different prompts."""
    return row.typed_extras.foreign


def is_repeatable(row: Result) -> bool:
    """Return whether `row` is from a local model with greedy decoding, so that an isolated request is reproducible."""
    # A temperature of None was not sent, so the server's default applied.
    return not row.is_cloud and row.typed_extras.settings.get("temperature", 0) == 0


def has_unordered_replies(row: Result) -> bool:
    """Return whether `row` has replies that were not requested sequentially, which a later run may not reproduce."""
    return bool(row.typed_extras.n_out_of_turn)


def has_same_weights(old: Result, new: Result) -> bool:
    """Return whether `old` and `new` record the same weights digest."""
    return bool(old.digest) and old.digest == new.digest


def has_same_data(old: Result, new: Result) -> bool:
    """Return whether `old` and `new` record the same data hash."""
    return old.typed_extras.data_hash is not None and old.typed_extras.data_hash == new.typed_extras.data_hash


def has_different_prompts(old: Result, new: Result) -> bool:
    """Return whether a sample that both `old` and `new` have was sent with a different prompt."""
    old_hashes = {attempt.key: attempt.prompt_hash for attempt in old.samples if attempt.prompt_hash}
    shared_attempts = [attempt for attempt in new.samples if attempt.prompt_hash and attempt.key in old_hashes]
    if shared_attempts:
        return any(attempt.prompt_hash != old_hashes[attempt.key] for attempt in shared_attempts)
    # A row's prompt hash covers all of its samples, so it is comparable only if the samples are the same.
    return has_same_data(old, new) and old.typed_extras.prompt_hash != new.typed_extras.prompt_hash


def describe_scorer(row: Result) -> dict[str, str]:
    """Return the scorer, embedder and judge that `row` records, by label."""
    values = {label: getattr(row.typed_extras, key) for key, label in _SCORER_LABELS.items()}
    return {label: str(value).removeprefix("sentence-transformers/") for label, value in values.items() if value}


def list_scorer_changes(old: Result, new: Result) -> list[str]:
    """Return a description of each change of scorer, embedder or judge from `old` to `new`."""
    return [f"{label}: {change}" for label, change in _find_differences(describe_scorer(old), describe_scorer(new))]


def find_changes(old: Result, new: Result) -> dict[str, str]:
    """Return the changes from `old` to `new` that could explain different replies, by label.

    Except for settings, a value that one of the results does not record is not a change.
    """
    changes = dict(_find_differences(_describe_runtime(old), _describe_runtime(new)))
    if _SERVER_VERSION in changes and _is_another_build(old, new):
        changes[SERVER_BUILD] = changes.pop(_SERVER_VERSION)
    old_settings, new_settings = _get_settings(old), _get_settings(new)
    for key in sorted(old_settings.keys() | new_settings.keys()):
        if old_settings.get(key) != new_settings.get(key):
            changes[f"setting {key}"] = f"{old_settings.get(key, 'unset')} -> {new_settings.get(key, 'unset')}"
    if has_different_prompts(old, new):
        changes["prompt"] = "reworded"
    return changes


def _describe_runtime(row: Result) -> dict[str, Any]:
    columns = {label: getattr(row, name) for name, label in _COLUMN_LABELS.items()}
    return columns | {label: getattr(row.typed_extras, key) for key, label in _EXTRAS_LABELS.items()}


def _is_another_build(old: Result, new: Result) -> bool:
    """Return whether one result is from conda-forge's llama.cpp and the other from the pinned release."""
    versions = str(old.server_version), str(new.server_version)
    return all(any(map(pattern.fullmatch, versions)) for pattern in (_CONDA_BUILD_PATTERN, _RELEASE_BUILD_PATTERN))


def _get_settings(row: Result) -> dict[str, Any]:
    # Like the sample count, `repeats` changes only the number of attempts.
    return {key: value for key, value in sorted(row.typed_extras.settings.items()) if key != "repeats"}


def _find_differences(old_values: Mapping[str, Any], new_values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (label, "old -> new") for each value that both mappings have and that differs. Digests are shortened."""
    for label, old in old_values.items():
        new = new_values.get(label)
        if not (old and new) or old == new:
            continue
        is_full_digest = "digest" in label and len(old) >= _FULL_DIGEST_LENGTH
        if is_full_digest and old[:_SHORT_DIGEST_LENGTH] != new[:_SHORT_DIGEST_LENGTH]:
            old, new = old[:_SHORT_DIGEST_LENGTH], new[:_SHORT_DIGEST_LENGTH]
        yield label, f"{old} -> {new}"
