"""Build the summary of stored results. This module sets the order of the report's sections."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from pytest_modeleval.analysis.comparison import Comparison, GateRule, compare_result
from pytest_modeleval.analysis.provenance import is_third_party_result
from pytest_modeleval.analysis.ranking import build_rankings
from pytest_modeleval.config.settings import Criteria
from pytest_modeleval.core.results import Result
from pytest_modeleval.report.blocks import Summary
from pytest_modeleval.report.hooks import ReportHooks
from pytest_modeleval.report.sections import cells, comparisons, languages, ranking, recommendations, resources, smoke
from pytest_modeleval.report.sections.gate import GateSummary
from pytest_modeleval.report.sections.sources import build_source_section
from pytest_modeleval.storage.reader import StoredResults, merge_sources
from pytest_modeleval.storage.run_directory import RunLevelFailure, RunMetadata


def summarize_results(
    sources: Sequence[StoredResults],
    criteria: Criteria,
    against: Sequence[StoredResults] = (),
    *,
    suites: Sequence[ReportHooks],
) -> Summary:
    """Return the summary of `sources`, evaluated by `criteria` and extended by `suites`.

    If `against` is given, the rows are compared with it. Otherwise they keep the verdicts of their runs.
    """
    labeled_sources = _label_sources([*sources, *against], suites)
    sources, against = labeled_sources[: len(sources)], labeled_sources[len(sources) :]
    merged = merge_sources(sources)
    rows = merged.rows
    runs = [source.run for source in sources if source.run]
    is_smoke = smoke.is_smoke_run(rows)
    smoke_errors = list(smoke.find_unusable_models(rows)) if is_smoke else []
    if against:
        rows = _compare_rows(rows, merge_sources(against).rows, criteria)
        gate = GateSummary(rows, [], is_gated=False)
    else:
        # A gate's verdict applies only to complete runs, not to rows that were replaced or that come from a CSV.
        has_complete_runs = len(runs) == len(sources) and not merged.displaced
        failures = _list_run_failures(runs) if has_complete_runs else []
        if not any(map(Comparison.from_result, rows)):  # with a baseline, only the gate decides the exit status
            failures += [RunLevelFailure(text=error) for error in smoke_errors]
            smoke_errors = []
        is_gated = has_complete_runs and all(run.options.get("baseline") for run in runs)
        gate = GateSummary(rows, failures, is_gated=is_gated)

    def is_eligible(model_rows: Sequence[Result]) -> bool:
        return all(suite.is_eligible(model_rows) for suite in suites)

    suite_groups = [*suite.get_ranking_groups(rows).items() for suite in suites]
    rankings = [] if is_smoke else build_rankings(rows, suite_groups)
    sections = [gate.build_failure_section()]
    if is_smoke:
        sections.append(smoke.build_section(rows, smoke_errors))
    if rankings:
        sections.append(recommendations.build_section(rankings, rows, criteria, is_eligible))
    for suite in suites:
        sections += suite.build_report_sections(rows, criteria)
    sections += [
        *cells.build_error_sections(rows),
        build_source_section(sources, merged, against),
        gate.build_comparison_section(),
    ]
    if rankings:
        sections += [
            *ranking.build_sections(rankings, criteria),
            languages.build_section(rankings),
            resources.build_speed_section(rankings),
            resources.build_memory_section(rows),
            comparisons.build_open_set_section(rankings),
            comparisons.build_reasoning_section(rankings),
            comparisons.build_cloud_section(rankings),
        ]
    sections += [section for section in cells.build_cell_sections(rows, criteria) if section.in_page or not is_smoke]
    sections.append(resources.build_host_section(rows, runs))

    is_single_run = len(sources) == len(runs) == 1 and not against
    headline = gate.build_headline(exit_status=runs[0].exit_status if is_single_run else None, is_smoke=is_smoke)
    return Summary(headline, [section for section in sections if section.blocks], gate.has_failed, is_smoke)


def _label_sources(sources: Sequence[StoredResults], suites: Sequence[ReportHooks]) -> list[StoredResults]:
    """Return `sources` with the model tags that `suites` assign. A suite sees the rows of all sources together."""
    rows: Sequence[Result] = [*source.rows for source in sources]
    for suite in suites:
        rows = suite.label_results(rows)
    remaining_rows = iter(rows)
    return [replace(source, rows=list(islice(remaining_rows, len(source.rows)))) for source in sources]


def _list_run_failures(runs: Sequence[RunMetadata]) -> list[RunLevelFailure]:
    failures = [*run.faults for run in runs]
    failures += [RunLevelFailure(text=f"The run of {run.started} did not finish.") for run in runs if not run.finished]
    return failures


def _compare_rows(rows: Sequence[Result], old_rows: Sequence[Result], criteria: Criteria) -> list[Result]:
    """Return `rows`, each with its comparison to the same cell in `old_rows`."""
    old_rows_by_key = {row.key: row for row in old_rows}
    rule = GateRule(criteria.gate, criteria.tolerance, len(rows))
    is_third_party_baseline = all(map(is_third_party_result, old_rows))
    compared_rows = []
    for row in rows:
        paired_row, comparison = compare_result(old_rows_by_key.get(row.key), row, rule)
        if is_third_party_baseline or is_third_party_result(row):
            comparison = copy.replace(comparison, verdict="not gated")
        compared_rows.append(comparison.attach_to_result(paired_row))
    return compared_rows
