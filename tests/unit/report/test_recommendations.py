"""The recommended model of a report."""

import pytest
from stored_results import make_result


def get_recommendation(page):
    row = page.get_table("Recommendations")[0]
    return row["best"], row["recommended"], row["reason"]


def test_smallest_model_within_the_margin_is_recommended(store_run, report):
    models = (
        make_result("big", size_mb=9),
        make_result("mid", range(1), size_mb=5),
        make_result("small", range(8), size_mb=3),
    )
    best, recommended, reason = get_recommendation(
        report.run(store_run(*models, make_result("tiny", range(60), size_mb=1)))
    )
    assert (best, recommended) == ("big", "mid")
    assert reason.endswith("too few samples to decide whether small would be enough")


@pytest.mark.parametrize("sample_count", [3, 19, 40])
@pytest.mark.parametrize("leader", ["big", "small", None])
def test_smallest_model_is_not_recommended_on_few_samples(store_run, report, sample_count, leader):
    models = (
        make_result(name, [] if name == leader else [0], sample_count, size_mb=size)
        for name, size in (("small", 1), ("big", 9))
    )
    _, recommended, reason = get_recommendation(report.run(store_run(*models)))
    assert recommended != "small"
    assert "too few samples" in reason


def test_insignificant_lead_gives_no_recommendation(store_run, report):
    rows = (
        make_result("a", range(15), 100, size_mb=2),
        make_result("b", range(15), 100, size_mb=5),
        make_result("c", range(20, 37), 100, size_mb=9),
    )
    recommendation = get_recommendation(
        report.run(store_run(*rows, make_result("useless", range(100), 100, size_mb=1)))
    )
    assert recommendation == ("a, b", "-", "too few samples: a leads, but c may be over 5 points better")


def test_large_task_does_not_hide_the_uncertainty_of_a_small_task(store_run, report):
    rows = [
        make_result(name, sample_count=sample_count, task=task, size_mb=size)
        for name, size in (("big", 9), ("small", 1))
        for task, sample_count in (("rooms", 400), ("notes", 5))
    ]
    _, recommended, reason = get_recommendation(report.run(store_run(*rows)))
    assert (recommended, reason) == ("big", "the best; too few samples to decide whether small would be enough")


def test_tag_with_several_digests_is_not_recommended(store_run, report):
    rows = [
        make_result(name, language=language, size_mb=size, digest=language if name == "a" else name)
        for name, size in (("a", 1), ("b", 5), ("c", 9))
        for language in ("en", "de")
    ]
    page = report.run(store_run(*rows))
    assert (get_recommendation(page)[1], "more than one set of weights" in page.markdown) == ("b", True)


def test_small_model_with_a_significant_lead_is_recommended(store_run, report):
    rows = make_result("small", sample_count=40, size_mb=1), make_result("big", range(20), 40, size_mb=9)
    assert get_recommendation(report.run(store_run(*rows)))[1] == "small"


def test_quantization_decides_the_size_if_the_weights_size_is_unknown(store_run, report):
    models = (make_result(name, extras={"size_b": 4, "quantization": name}) for name in ("fp16", "q4_K_M", "q8_0"))
    assert get_recommendation(report.run(store_run(*models)))[1] == "q4_K_M"


@pytest.mark.parametrize(
    ("limit", "recommended", "reason"),
    [
        ((), "small", ""),
        (("--max-latency", 500), "mid", ""),
        (("--min-language", 1), "mid", ""),
        (("--max-memory", 1500, "--max-latency", 500), "-", "none is within 5 points: big needs 9000 MiB"),
        (("--max-memory", 10), "-", "no model is within the limits"),
    ],
)
def test_recommendation_is_within_the_limits(store_run, report, limit, recommended, reason):
    rows = [
        make_result(
            name,
            incorrect if language == "de" else [],
            language=language,
            size_mb=size,
            vram_resident_mb=size,
            e2e_p50_ms=e2e,
        )
        for name, incorrect, size, e2e in (
            ("big", [], 9000, 400),
            ("mid", [], 5000, 300),
            ("small", [0], 1000, 900),
            ("tiny", [*range(99)], 100, 50),
        )
        for language in ("en", "de")
    ]
    recommendation = get_recommendation(report.run(store_run(*rows), *limit))
    assert (recommendation[1], reason in recommendation[2]) == (recommended, True)


def test_model_that_is_partly_offloaded_to_the_cpu_exceeds_the_memory_limit(store_run, report):
    rows = (
        make_result("big", size_mb=9000, vram_resident_mb=3900),
        make_result("small", range(99), size_mb=500, vram_resident_mb=600),
    )
    assert "big needs 9000 MiB" in get_recommendation(report.run(store_run(*rows), "--max-memory=4000"))[2]


def test_calibration_warning_requires_an_interval_below_the_threshold(store_run, report):
    counts = {"a": (3, 3), "b": (10, 20), "c": (14, 20), "d": (5, 5)}  # (incorrect, total)
    rows = [make_result(model, range(incorrect), total, "calibration") for model, (incorrect, total) in counts.items()]
    assert "calibration is under 0.60 for c (0.30 in en), d (0.00 in en)." in report.run(store_run(*rows)).terminal
