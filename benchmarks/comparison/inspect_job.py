"""Run one Inspect task for each cell in cells.json.

Usage: python job.py MODEL MAX_CONNECTIONS. It runs in Inspect's virtual environment, whose Python may be older.
"""

import json
import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, GenerateConfig
from inspect_ai.scorer import exact


def _build_sample(row):
    """Convert the JSONL `row` to an Inspect sample."""
    messages = [ChatMessageSystem(content=row["system"]), ChatMessageUser(content=row["user"])]
    return Sample(messages, target=row["target"], id=row["id"])


def _build_task(name, parameters):
    """Return the task that sends the prompts in `<name>.jsonl` with the request `parameters`."""
    standard_parameters = {key: parameters.pop(key) for key in ("max_tokens", "temperature")}
    config = GenerateConfig(**standard_parameters, extra_body=parameters)
    dataset = json_dataset(f"{name}.jsonl", _build_sample)
    return inspect_ai.Task(dataset, scorer=exact(), config=config, name=name)


if __name__ == "__main__":
    model, max_connections = sys.argv[1:]
    parameters_by_name = json.loads(Path("cells.json").read_text())
    tasks = [_build_task(name, parameters) for name, parameters in parameters_by_name.items()]
    inspect_ai.eval(tasks, model=model, max_connections=int(max_connections), display="none", log_dir="logs")
