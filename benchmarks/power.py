"""Estimate the gate's false alarm rate and power on sampled cells, by seeded simulation.

    python benchmarks/power.py [RUNS]

One model has 50 cells: the five packaged task modes, with their sample counts, in ten languages. Each sample has its
own probability of a correct answer, drawn from Beta(0.7, 0.3) and the same in every language. The scores of the
baseline and of the new run are drawn independently.
"""

import json
import random
import sys
from functools import partial

from pytest_modeleval.analysis.comparison import GateRule, compare_result, compute_pooled_verdicts
from pytest_modeleval.core.results import Attempt, Result

SAMPLE_COUNTS = {
    ("calibration", "default"): 20,
    ("rooms", "closed"): 101,
    ("rooms", "open"): 101,
    ("entities", "default"): 50,
    ("memories", "default"): 40,
}
LANGUAGES = [f"l{index}" for index in range(10)]
ACCURACY = 0.7
SAMPLED_EXTRAS_JSON = json.dumps({"settings": {"temperature": 0.8}})
ACCURACY_DROPS = (0, 0.02, 0.05, 0.1)
SINGLE_CELL_KEY = ("rooms", "closed", LANGUAGES[0])
#: The cells whose accuracy drops, the number of repeats, and whether the languages are correlated.
SCENARIOS = (("all cells", 1, False), ("all cells", 1, True), ("one cell", 1, False), ("one cell", 5, False))
DEFAULT_RUN_COUNT = 400


def build_result(cell_key, scores):
    """Return the result of the cell `cell_key`, whose `scores` are keyed by sample index and repeat."""
    attempts = tuple(
        Attempt(id=str(sample_index), hash="h", repeat=repeat, reply="", outcome="ok", score=score)
        for (sample_index, repeat), score in scores.items()
    )
    accuracy = sum(scores.values()) / len(scores)
    return Result("model", *cell_key, accuracy=accuracy, extras_json=SAMPLED_EXTRAS_JSON, samples=attempts)


def draw_results(rng, probabilities, get_drop, repeat_count, is_correlated):
    """Draw a result for every cell from `rng`, with `repeat_count` attempts per sample.

    `probabilities` has each sample's probability of a correct answer, by task. `get_drop` returns the accuracy drop
    for a cell key. If `is_correlated`, a sample has the same scores in every language: the worst case for pooling.
    """
    results = []
    for (task, mode), sample_count in SAMPLE_COUNTS.items():
        scores = None
        for language in LANGUAGES:
            cell_key = task, mode, language
            if scores is None or not is_correlated:
                scale = 1 - get_drop(cell_key) / ACCURACY
                scores = {
                    (sample_index, repeat): float(rng.random() < probabilities[task][sample_index] * scale)
                    for sample_index in range(sample_count)
                    for repeat in range(repeat_count)
                }
            results.append(build_result(cell_key, scores))
    return results


def get_zero_drop(cell_key):
    """Return the accuracy drop of an unchanged model, for any `cell_key`."""
    return 0


def get_scenario_drop(scope, drop, cell_key):
    """Return `drop` if `scope` includes `cell_key`, or else 0."""
    return drop if scope == "all cells" or cell_key == SINGLE_CELL_KEY else 0


def simulate_gate(rng, get_drop, repeat_count, is_correlated):
    """Return whether the gate fails for one baseline and one new run. The parameters are those of `draw_results`."""
    probabilities = {
        task: [rng.betavariate(ACCURACY, 1 - ACCURACY) for _ in range(sample_count)]
        for (task, _), sample_count in SAMPLE_COUNTS.items()
    }
    old_results = draw_results(rng, probabilities, get_zero_drop, repeat_count, is_correlated)
    new_results = draw_results(rng, probabilities, get_drop, repeat_count, is_correlated)
    rule = GateRule("drop", tolerance=0.01, test_count=len(new_results))
    comparisons, compared_results = [], []
    for old_result, new_result in zip(old_results, new_results, strict=True):
        result, comparison = compare_result(old_result, new_result, rule)
        comparisons.append(comparison)
        compared_results.append(comparison.attach_to_result(result))
    comparisons += compute_pooled_verdicts(compared_results).values()
    return any(comparison.is_failure for comparison in comparisons)


def estimate_failure_rate(run_count, get_drop=get_zero_drop, repeat_count=1, is_correlated=False):
    """Return the fraction of `run_count` simulations in which the gate fails.

    `get_drop`, `repeat_count` and `is_correlated` are passed to `simulate_gate`.
    """
    rng = random.Random(1)
    return sum(simulate_gate(rng, get_drop, repeat_count, is_correlated) for _ in range(run_count)) / run_count


def main(run_count):
    """Print the failure rate over `run_count` simulations for each scenario and accuracy drop."""
    for scope, repeat_count, is_correlated in SCENARIOS:
        rates = []
        for drop in ACCURACY_DROPS:
            rate = estimate_failure_rate(
                run_count, partial(get_scenario_drop, scope, drop), repeat_count, is_correlated
            )
            rates.append(f"{drop * 100:.0f} points: {rate:.1%}")
        correlation = "correlated" if is_correlated else "independent"
        print(f"drop in {scope}, {repeat_count} repeat(s), {correlation} languages: {'; '.join(rates)}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_RUN_COUNT)
