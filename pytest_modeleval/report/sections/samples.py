"""The incorrect and flipped samples of each cell, within a limit on the size of the page."""

from collections.abc import Sequence
from dataclasses import replace
from html import escape

from pytest_modeleval.analysis.comparison import Comparison
from pytest_modeleval.core.formatting import escape_control_characters, format_count
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.core.results import Attempt, CellKey, Result, format_task_name
from pytest_modeleval.report.blocks import Block, Collapsible, Record, Text

_PAGE_BUDGET_BYTES = 4_000_000
_RECORD_MARKUP_BYTES = 100
_MAX_FIELD_CHARACTERS = 800
# On a small budget, short excerpts of several samples are more useful than one complete sample.
_MIN_FIELDS_PER_BUDGET = 12
# A drifted cell gets this many times the budget of another cell.
_DRIFTED_CELL_WEIGHT = 10


def format_cell_name(row: Result) -> str:
    """Return the task, mode and language of `row`."""
    return f"{format_task_name(row)} {row.language}"


def get_anchor(row: Result) -> str | None:
    """Return the id of the element that lists the samples of `row`, or None if the page lists none."""
    has_listed_samples = any(attempt.change or attempt.score != 1 for attempt in row.samples)
    return f"cell-{compute_hash(row.key)}" if has_listed_samples and row.accuracy is not None else None


def list_flipped_attempts(row: Result) -> list[Attempt]:
    """Return the attempts of `row` whose score differs from the baseline, largest drop first."""
    return sorted((attempt for attempt in row.samples if attempt.change), key=lambda attempt: attempt.change)


def build_attempt_record(attempt: Attempt) -> Record:
    """Return the score, input, expected answer and reply of `attempt`, with those of the baseline if it flipped."""
    name = f"{attempt.id}, repeat {attempt.repeat}" if attempt.repeat else attempt.id
    result = f"{attempt.score or 0:.2f}"
    if attempt.outcome != "ok":
        result += f" ({attempt.outcome})"
    fields = [("input", attempt.input), ("expected", attempt.expected)]
    if attempt.change:
        result = f"{attempt.baseline_score:.2f} -> {result}"
        fields += [("old reply", attempt.baseline_reply), ("new reply", attempt.reply)]
    else:
        fields.append(("reply", attempt.reply))
    return Record(
        f"{name}: {result}",
        [(label, text) for label, text in fields if text is not None],
        "failure" if attempt.change < 0 else "success" if attempt.change else "",
    )


def truncate_middle(text: str, limit: int) -> str:
    """Keep `limit` characters of `text`, including its end, where a prompt has its question and a loop is visible."""
    if len(text) <= limit:
        return text
    head_length = limit * 2 // 3
    return f"{text[:head_length]} [{len(text) - limit} characters omitted] {text[head_length - limit :]}"


def build_sample_blocks(rows: Sequence[Result]) -> dict[CellKey, Collapsible]:
    """Return a block for each of `rows` that has samples to list.

    Drifted cells get their part of the page's budget first. The bytes that a cell does not use go to the later cells.
    """
    listed_rows = [row for row in rows if get_anchor(row)]
    drifted_keys = {row.key for row in listed_rows if _has_drifted(row)}
    listed_rows.sort(key=lambda row: (row.key not in drifted_keys, len(row.samples)))
    weights = [_DRIFTED_CELL_WEIGHT if row.key in drifted_keys else 1 for row in listed_rows]
    remaining_bytes, remaining_weight = _PAGE_BUDGET_BYTES, sum(weights)
    blocks = {}
    for row, weight in zip(listed_rows, weights, strict=True):
        blocks[row.key], used_bytes = _build_sample_block(row, remaining_bytes * weight // remaining_weight)
        remaining_bytes -= used_bytes
        remaining_weight -= weight
    return blocks


def _has_drifted(row: Result) -> bool:
    comparison = Comparison.from_result(row)
    return comparison is not None and comparison.verdict == "drift"


def _build_sample_block(row: Result, budget_bytes: int) -> tuple[Collapsible, int]:
    """Return the flipped and then the incorrect samples of `row` that fit `budget_bytes`, and their size in bytes."""
    flipped = list_flipped_attempts(row)
    incorrect = [attempt for attempt in row.samples if attempt.score != 1]
    incorrect.sort(key=lambda attempt: attempt.score or 0)
    attempts = flipped + [attempt for attempt in incorrect if not attempt.change]
    field_limit = min(_MAX_FIELD_CHARACTERS, budget_bytes // _MIN_FIELDS_PER_BUDGET)
    blocks: list[Block] = []
    used_bytes = 0
    for attempt in attempts:
        record = build_attempt_record(attempt)
        record = replace(record, fields=[(label, truncate_middle(text, field_limit)) for label, text in record.fields])
        record_bytes = _estimate_html_bytes(record)
        if used_bytes + record_bytes > budget_bytes:
            omitted_attempts = format_count(len(attempts) - len(blocks), "more attempt")
            blocks.append(Text(f"samples.jsonl has {omitted_attempts}.", "muted"))
            break
        blocks.append(record)
        used_bytes += record_bytes
    title = f"{format_cell_name(row)}: {len(incorrect)} of {len(row.samples)} incorrect or partly correct"
    if flipped:
        title += f", {len(flipped)} flipped"
    return Collapsible(title, blocks, get_anchor(row)), used_bytes


def _estimate_html_bytes(record: Record) -> int:
    content = record.title + "".join(text for _, text in record.fields)
    return _RECORD_MARKUP_BYTES + len(escape(escape_control_characters(content)).encode())
