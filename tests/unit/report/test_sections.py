"""The headline, the rankings and the other sections of a report."""

import re

import pytest
from stored_results import make_error_result, make_result

from pytest_modeleval.core.results import Result


def test_overall_weights_task_modes_equally_and_excludes_calibration(store_run, report):
    rows = make_result("a", range(100)), make_result("a", language="de"), make_result("a", range(3), 4, "notes")
    page = report.run(store_run(*rows, make_result("a", range(19), 20, "calibration")))
    assert page.get_column("overall", "accuracy") == ["0.500"]
    assert "calibration is under 0.60 for a (0.05 in en)" in page.terminal
    assert page.get_table("Languages") == [{"model": "a", "en": "0.500", "de": "1.000"}]
    assert "Excluded because they have only one language: notes" in page.text


def test_run_is_ranked_unless_all_measured_rows_are_smoke_tier(store_run, report):
    smoke_row = make_result("a", extras={"tier": "smoke"})
    assert "Recommendations" in report.run(store_run(smoke_row, make_result("b"))).terminal
    skipped_row = Result("b", "rooms", "default", "en", status="skipped", error="not installed")
    terminal = report.run(store_run(smoke_row, skipped_row)).terminal
    assert "Smoke test incomplete: 1 cell measured, 1 skipped." in terminal
    assert "b (rooms en): skipped: not installed" in terminal


def test_task_named_overall_does_not_replace_the_mean(store_run, report):
    page = report.run(store_run(make_result("a", task="overall"), make_result("a", range(100))))
    assert page.get_column("overall", "accuracy") == ["0.750"]


def test_incomparable_models_are_ranked_separately_and_failed_cells_are_shown(store_run, report):
    complete_rows = [
        make_result(name, range(incorrect), task=task)
        for name, incorrect in (("a", 50), ("b", 52))
        for task in ("rooms", "notes")
    ]
    page = report.run(
        store_run(
            *complete_rows,
            make_result("c"),
            make_error_result("c", "notes"),
            make_result("d", sample_count=3),
            make_result("d", sample_count=3, task="notes"),
        )
    )
    assert (page.get_column("overall", "model"), page.get_column("overall", "")) == (
        ["a", "b"],
        ["", "tied"],
    )
    assert page.get_column("rooms", "model") == ["c", "a", "b"]
    assert page.get_column("Languages", "en")[2] == "failed"
    assert "the server crashed" in page.text
    assert "| c | error | notes en |" in page.markdown
    assert "Excluded because of missing cells or different samples: c (overall, notes), d." in page.markdown


def test_speed_is_ranked_per_host_and_memory_is_compared_with_the_expected_vram(store_run, report):
    expected = {"expected_vram_mb": 2000}
    rows = (
        make_result("a", e2e_p50_ms=600, vram_resident_mb=3000, extras=expected),
        make_result("b", range(9), e2e_p50_ms=500),
    )
    page = report.run(store_run(*rows, make_result("c", range(41), e2e_p50_ms=5, host="there")))
    assert [page.get_column("Speed", "model", index) for index in (0, 1)] == [["b", "a"], ["c"]]
    assert page.get_table("Memory")[1].items() >= {"expected": "2000", "resident/expected": "1.50x"}.items()
    assert "Pareto front: b (2), a (1)" in page.text
    assert page.get_column("rooms", "ready") == ["0/1", "1/1", "0/1"]
    assert report.run(store_run(*rows), "--ready-latency=600").get_column("rooms", "ready") == ["1/1", "1/1"]


def test_open_set_reasoning_cloud_and_hallucination_sections(store_run, report):
    task = "room_classification:open"
    rows = [
        make_result("q", range(70), task=task, digest="q"),
        make_result("other", range(62), task=task),
        make_result("q+think", range(50), task=task, digest="q", extras={"settings": {"think": True}}),
        make_result("far", range(25), 50, task, host="cloud"),
        make_result("q", task="memory_extraction", extras={"mean_hallucination_rate": 0.9}),
        make_result("other", range(9), task="memory_extraction", extras={"mean_hallucination_rate": 0}),
    ]
    page = report.run(store_run(*rows))
    assert re.search(r"Viable, .* 0.7: q\+think \(0.750[^)]*\)\.", page.text)
    reasoning_row = next(row for row in page.get_table("Instruct and reasoning models") if row["task"] == task)
    assert (reasoning_row["instruct"], reasoning_row["difference"][:5]) == ("q", "+10.0")
    cloud_row = next(row for row in page.get_table("Local and cloud models") if row["task"] == task)
    assert (cloud_row["best local"], cloud_row["n"], cloud_row["difference"][:5]) == ("q+think", "50", "+50.0")
    assert page.get_column("memory_extraction", "hallucination") == ["0.90", "0.00"]
    assert "penalizes thorough models" in page.text


def test_latencies_from_several_hosts_are_not_averaged_in_the_cloud_comparison(store_run, report):
    rows = [
        make_result("near", language=language, host=language, e2e_p50_ms=e2e)
        for language, e2e in (("en", 100), ("de", 900))
    ]
    rows += [make_result("far", language=language, host="cloud", e2e_p50_ms=300) for language in ("en", "de")]
    assert set(report.run(store_run(*rows)).get_column("Local and cloud models", "e2e p50, ms")) == {"-"}


@pytest.mark.parametrize(
    ("exit_status", "note"),
    [
        (pytest.ExitCode.OK, ""),
        (pytest.ExitCode.TESTS_FAILED, " Other tests of the run failed."),
        (pytest.ExitCode.INTERRUPTED, " The run was interrupted."),
        (pytest.ExitCode.INTERNAL_ERROR, " pytest exited with status 3."),
    ],
)
def test_headline_explains_the_exit_status(store_run, report, exit_status, note):
    page = report.run(store_run(make_result("a", sample_count=1), exit_status=int(exit_status)))
    assert page.markdown.splitlines()[0] == f"**1 cell measured. Nothing was gated: no baseline is configured.{note}**"
