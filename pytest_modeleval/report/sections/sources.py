"""The section that says where the results come from: the cache, merged runs and other harnesses."""

from collections.abc import Iterator, Sequence

from pytest_modeleval.analysis.provenance import is_third_party_result
from pytest_modeleval.core.formatting import format_count, format_truncated_list
from pytest_modeleval.report.blocks import Section, Text
from pytest_modeleval.storage.reader import MergedResults, StoredResults

_THIRD_PARTY_WARNING = (
    "Rows from another harness use its own prompts, so they are never gated and are ranked separately. "
    "Their error rows and zero timings are read as empty, and their intervals are estimated from n."
)


def build_source_section(
    sources: Sequence[StoredResults], merged: MergedResults, against: Sequence[StoredResults]
) -> Section:
    """Return the notes on `sources`, on `merged`, which is their merge, and on the comparison with `against`."""
    notes = list(_describe_merge(sources, merged))
    if against:
        names = format_truncated_list([source.path.name for source in against])
        notes.append(Text(f"Compared with {names}, without a recheck of any sample."))
        missing_keys = {row.key for source in against for row in source.rows} - {row.key for row in merged.rows}
        if missing_keys:
            missing_cells = format_count(len(missing_keys), "cell")
            notes.append(Text(f"These results lack {missing_cells} of that baseline.", "warning"))
    if any(is_third_party_result(row) for source in (*sources, *against) for row in source.rows):
        notes.append(Text(_THIRD_PARTY_WARNING, "warning"))
    return Section("Sources", notes, in_markdown=True, in_terminal=True)


def _describe_merge(sources: Sequence[StoredResults], merged: MergedResults) -> Iterator[Text]:
    if reused_count := sum(row.typed_extras.n_reused for row in merged.rows):
        reply_count = sum(sum(row.typed_extras.outcomes.values()) for row in merged.rows)
        yield Text(f"{reused_count} of {reply_count} replies were reused from the cache; none of those is timed.")
    if len(sources) > 1:
        yield Text(f"Merged from {format_truncated_list([source.path.name for source in sources], 8)}.")
    if repeated_keys := {row.key for row in merged.displaced}:
        repeated_cells = format_count(len(repeated_keys), "cell")
        yield Text(f"More than one row for {repeated_cells}: the newest row with an accuracy is used.")
    dates = {row.key: row.run_date for row in merged.rows if row.accuracy is not None}
    if outdated_ids := [row.cell_id for row in merged.displaced if row.run_date > dates.get(row.key, row.run_date)]:
        outdated_cells = format_truncated_list(outdated_ids)
        yield Text(f"A later run did not measure {outdated_cells}; an older row is shown.", "warning")
