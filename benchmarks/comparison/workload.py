"""Write a benchmark's samples as a datasets directory that both pytest-modeleval and MemPalace can read.

In this package, a `cell` is a `task:mode` selector.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from pytest_modeleval.config.candidates import Sampling
from pytest_modeleval.registry import get_builtin_tasks
from pytest_modeleval.tasks.dataset import load_samples

CLOSED_ROOMS_CELL = "room_classification:closed"
CALIBRATION_CELL = "calibration:default"
DEFAULT_CELLS = (
    CLOSED_ROOMS_CELL,
    "room_classification:open",
    "entity_extraction:default",
    "memory_extraction:default",
    CALIBRATION_CELL,
)
TASKS = {f"{task.name}:{task.mode}": task for modes in get_builtin_tasks().values() for task in modes}
SAMPLING = Sampling().model_dump(exclude={"max_tokens"})
NUM_CTX = 4096
EMBED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read_jsonl(path):
    """Yield the rows of the JSON Lines file `path`."""
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def write_jsonl(path, rows):
    """Write `rows` to the JSON Lines file `path`, and create its directory if necessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def load_english_samples(datasets_directory, cell):
    """Return the English samples of `cell` in `datasets_directory`."""
    task = TASKS[cell]
    return load_samples(task, datasets_directory / task.name / "dataset.jsonl", "en")


def get_max_tokens(cell, token_limit):
    """Return the default `max_tokens` of `cell`, lowered to `token_limit` if that is set."""
    return min(TASKS[cell].fallback_max_tokens, token_limit or NUM_CTX)


@dataclass(frozen=True)
class Workload:
    """The cells that a benchmark evaluates, and the datasets `directory` that has their samples."""

    directory: Path
    #: The number of samples in all languages, by cell.
    sample_counts: dict[str, int]
    #: An upper bound for every cell's `max_tokens`.
    token_limit: int | None = None

    @property
    def sample_count(self):
        """The number of samples in all cells."""
        return sum(self.sample_counts.values())

    @property
    def max_tokens(self):
        """The largest `max_tokens` of any cell."""
        return max(get_max_tokens(cell, self.token_limit) for cell in self.sample_counts)

    @property
    def needs_embedder(self):
        """Whether the scorer of any cell needs the embedder."""
        return any(TASKS[cell].scorer.needs_embedder for cell in self.sample_counts)

    def build_prompts(self, cell):
        """Yield pytest-modeleval's prompts and expected answer for each sample of `cell`, for another client."""
        task = TASKS[cell]
        for sample in load_english_samples(self.directory, cell):
            system_message, user_message = task.build_messages(sample.row)
            yield {
                "id": sample.id,
                "system": system_message["content"],
                "user": user_message["content"],
                "target": task.format_expected(sample.row),
            }


def _read_task_files(source_directory, task):
    """Return the rows of `task` in `source_directory` by file stem, in sample order: MemPalace joins them by index."""
    task_directory = source_directory / task.name
    samples = list(read_jsonl(task_directory / "dataset.jsonl"))
    rows_by_stem = {"dataset": samples}
    for stem in task.joins.values():
        rows_by_id = {row["id"]: row for row in read_jsonl(task_directory / f"{stem}.jsonl")}
        rows_by_stem[stem] = [rows_by_id[sample["id"]] for sample in samples]
    return rows_by_stem


def create_english_workload(source_directory, output_directory, cells, sample_limit=None, token_limit=None):
    """Copy the first `sample_limit` English samples of each of `cells` from `source_directory` to `output_directory`.

    `token_limit` lowers every `max_tokens` that exceeds it.
    """
    sample_counts = {}
    for cell in cells:
        task = TASKS[cell]
        task_directory = output_directory / task.name
        rows_by_stem = _read_task_files(source_directory, task)
        for stem, rows in rows_by_stem.items():
            write_jsonl(task_directory / f"{stem}.jsonl", rows[:sample_limit])
        sample_counts[cell] = len(rows_by_stem["dataset"][:sample_limit])
        if get_max_tokens(cell, token_limit) < task.fallback_max_tokens:
            (task_directory / "task.yaml").write_text(f"max_tokens: {token_limit}\n")
    return Workload(output_directory, sample_counts, token_limit)


def create_synthetic_workload(source_directory, output_directory, sample_count, language_count=1):
    """Write `sample_count` closed room classification samples to `output_directory`, in `language_count` languages.

    The rows repeat those in `source_directory`. Every prompt gets a unique suffix, so no request is deduplicated.
    """
    task = TASKS[CLOSED_ROOMS_CELL]
    task_directory = output_directory / task.name
    row_count = max(sample_count // language_count, 1)
    rows_by_stem = {
        stem: [rows[index % len(rows)] | {"id": f"s{index}"} for index in range(row_count)]
        for stem, rows in _read_task_files(source_directory, task).items()
    }
    samples = rows_by_stem.pop("dataset")
    for stem, rows in rows_by_stem.items():
        write_jsonl(task_directory / f"{stem}.jsonl", rows)
    for language_index in range(language_count):
        file_name = f"dataset.x{language_index}.jsonl" if language_index else "dataset.jsonl"
        rows = (
            row | {"session_summary": f"{row['session_summary']} ({language_index}/{row['id']})"} for row in samples
        )
        write_jsonl(task_directory / file_name, rows)
    return Workload(output_directory, {CLOSED_ROOMS_CELL: row_count * language_count})
