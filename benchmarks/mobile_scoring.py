"""Time the scoring of all MATH-500 and IFBench attempts of a run, including the start of the worker processes.

    python benchmarks/mobile_scoring.py DATASETS REPLIES

DATASETS is a directory that may have the published files. REPLIES is a JSON Lines file of real IFBench replies, each
in the field `reply`. Each repeat of a sample uses another sample's answer, so a cached score is reused only if two
pairs of answers are equal.
"""

import contextlib
import io
import json
import sys
import time
from pathlib import Path

from pytest_modeleval.scorers.base import ScoringContext
from pytest_modeleval.suites.mobile.assets import AssetStore
from pytest_modeleval.suites.mobile.ifbench import IfBench
from pytest_modeleval.suites.mobile.math500 import Math500
from pytest_modeleval.suites.mobile.protocol import REPEATS
from pytest_modeleval.system.progress import Progress


def measure_scoring(task, datasets_directory, get_reply):
    """Load `task` from `datasets_directory`, score each `get_reply(rows, index, repeat)`, and return the seconds."""
    start_time = time.perf_counter()
    with contextlib.closing(task):
        assets = AssetStore(datasets_directory / task.name, is_offline=False, progress=Progress(io.StringIO()))
        rows = [sample.row for sample in task.load_from_assets(assets)]
        scores = [
            task.score_reply(row, get_reply(rows, index, repeat), ScoringContext())
            for repeat in range(REPEATS)
            for index, row in enumerate(rows)
        ]
    seconds = time.perf_counter() - start_time
    failure_count = sum("scorer_fault" in score.details for score in scores)
    correct_count = sum(score.value == 1 for score in scores)
    print(
        f"{task.name}: {len(scores)} attempts in {seconds:.1f} s; "
        f"{correct_count} correct, {failure_count} scorer failures"
    )
    return seconds


def build_math_reply(rows, index, repeat):
    """Return the answer of `rows[index]` if `repeat` is 0, else another row's: a mismatch is the slowest to check."""
    return rf"So it is \boxed{{{rows[index - repeat].answer}}}."


def main(datasets_directory, replies_path):
    """Time both tasks of `datasets_directory`, with the IFBench replies in `replies_path`."""
    lines = replies_path.read_text("utf-8").split("\n")
    replies = [json.loads(line)["reply"] for line in lines if line]

    def get_ifbench_reply(rows, index, repeat):
        return replies[(index + repeat) % len(replies)]

    seconds = measure_scoring(Math500(has_judge=False), datasets_directory, build_math_reply)
    seconds += measure_scoring(IfBench(), datasets_directory, get_ifbench_reply)
    print(f"total: {seconds:.1f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
