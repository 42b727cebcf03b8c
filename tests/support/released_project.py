"""The project in tests/compatibility/stored/releases, which earlier releases have run against the fake server."""

import json
import re

from project import ROOT

RELEASES_DIRECTORY = ROOT / "tests/compatibility/stored/releases"
#: For each model, how many of the calibration samples it answers correctly.
RECORDED_CORRECT_COUNTS = {"tiny:1b": 3, "small:3b": 6}
REGRESSED_CORRECT_COUNTS = {"tiny:1b": 3, "small:3b": 2}


def script_models(server, correct_counts):
    """Make `server` get the first `correct_counts[tag]` calibration samples right. Only small:3b finds Bo."""

    def answer_calibration(body):
        sample_number = int(re.search(r"sample (\d+)", body["messages"][-1]["content"])[1])
        return "yes" if sample_number <= correct_counts[body["model"]] else "no"

    def extract_entities(body):
        names = ["Ada", "Bo"] if body["model"] == "small:3b" and "Bo" in body["messages"][-1]["content"] else ["Ada"]
        return json.dumps({"entities": [{"name": name, "type": "person"} for name in names]})

    server.script = {"Text: sample": answer_calibration, "": extract_entities}


def summarize_gate(rows):
    """Return each cell's status, accuracy and gate result, without any wording."""
    summary = {}
    for row in rows:
        gate = json.loads(row["extras_json"])["gate"]
        cell = f"{row['model_tag']} {row['task']} {row['language']}"
        summary[cell] = [row["status"], row["accuracy"], *map(gate.get, ("verdict", "n", "old", "new", "interval"))]
    return summary


def extract_table_values(markdown):
    """Return the model names and numbers of each table row of `markdown` that names a model."""
    lines = [line.replace("\\", "") for line in markdown.splitlines() if line.startswith("|")]
    rows = [re.findall(r"tiny:1b|small:3b|(?<!\d)[-+]?\d+\.\d+", line) for line in lines]
    return sorted(row for row in rows if {"tiny:1b", "small:3b"} & set(row))
