"""A mistyped value in the extras of a stored result is an input error that names the file, the line and the key."""

import csv
import json
import shutil

import pytest
from command_line import run_cli
from project import ROOT, read_csv

STORED = ROOT / "tests" / "compatibility" / "stored"
BASELINE_FILE = "baseline-1/tiny@1b/calibration.default.en.jsonl"
TEXT_KEYS = (
    *("accelerator", "data_hash", "prompt_hash", "template_hash", "request_hash", "scorer_hash", "entry_hash"),
    *("scorer", "embedder", "embedder_digest", "judge", "judge_digest", "metric", "suite"),
    *("family", "variant", "quantization", "tier", "listed_in"),
)
NUMBER_KEYS = (
    *("n_reused", "n_out_of_turn", "weights_mb", "size_b", "expected_vram_mb", "window"),
    *("f1", "mean_hallucination_rate", "correct_rate", "hallucination_rate"),
)
OTHER_KEYS = ("private", "foreign", "notes", "outcomes", "settings", "departures", "admission", "gate")
#: The keys to add, and the name of the invalid one in the error.
INVALID_EXTRAS = [
    *(({key: 4}, key) for key in (*TEXT_KEYS, "reasoning")),
    *(({key: "4"}, key) for key in (*NUMBER_KEYS, *OTHER_KEYS)),
    *(({key: None}, key) for key in ("n_reused", "notes", "outcomes", "settings", "gate")),
    ({"size_b": float("nan")}, "size_b"),
    ({"weights_mb": 10**400}, "weights_mb"),
    ({"notes": [4]}, "notes"),
    ({"departures": [None]}, "departures"),
    ({"outcomes": {"ok": "4"}}, "outcomes.ok"),
    ({"settings": {"temperature": "0"}}, "settings.temperature"),
    ({"settings": {"think": []}}, "settings.think"),
    ({"admission": {"eligible": True}}, "admission.weights_bytes"),
    ({"admission": {"weights_bytes": 4, "cache_bytes": "4"}}, "admission.cache_bytes"),
    ({"gate": {"verdict": "good"}}, "gate.verdict"),
    ({"gate": {"verdict": "held", "interval": [0, "high"]}}, "gate.interval"),
    ({"gate": {"verdict": "held", "vram": [1, 10**400]}}, "gate.vram"),
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run-1", "baseline-1"):
        shutil.copytree(STORED / name, tmp_path / name)
    return tmp_path


def write_extras(directory, file_name, extras):
    """Write the stored file `file_name` to `directory`, with `extras` added to its first result."""
    if file_name == BASELINE_FILE:
        header, _, attempts = (STORED / file_name).read_text().partition("\n")
        (directory / file_name).write_text(f"{json.dumps(json.loads(header) | extras)}\n{attempts}")
        return
    rows = read_csv(STORED / file_name)
    rows[0]["extras_json"] = json.dumps(json.loads(rows[0]["extras_json"]) | extras)
    with (directory / file_name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def get_report_error(source, capsys):
    """Return the message with which `modeleval report` rejects `source`."""
    with pytest.raises(SystemExit, match="2"):
        run_cli(["report", source])
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "file_name", "line_number"),
    [
        ("run-1/results.csv", "run-1/results.csv", 2),
        ("run-1", "run-1/results.csv", 2),
        ("baseline-1", BASELINE_FILE, 1),
    ],
    ids=["csv", "run", "baseline"],
)
def test_the_report_names_the_file_line_and_key(stored, capsys, source, file_name, line_number):
    for extras, key in INVALID_EXTRAS:
        write_extras(stored, file_name, extras)
        assert key in get_report_error(source, capsys).partition(f"{file_name}:{line_number}: ")[2], extras

    write_extras(stored, file_name, {"key_of_a_later_release": [None], "size_b": 4, "variant": None})
    assert run_cli(["report", source]) == 0


def test_a_third_party_csv_is_checked_only_in_the_values_that_are_used(stored, capsys):
    def write_csv(extras):
        quoted_extras = json.dumps(extras).replace('"', '""')
        header = "model_tag,task,mode,n_samples,accuracy,extras_json"
        (stored / "other.csv").write_text(f'{header}\nm,t,default,9,0.5,"{quoted_extras}"\n')

    write_csv({"settings": "theirs", "mean_hallucination_rate": float("nan")})
    assert run_cli(["report", "other.csv"]) == 0
    write_csv({"outcomes": 4})
    assert "other.csv:2: extras_json.outcomes" in get_report_error("other.csv", capsys)


def test_an_invalid_baseline_stops_a_run_before_any_request(project, server):
    project.write_calibration("s1")
    shutil.copytree(STORED / "baseline-1", project.path / "baseline-1")
    write_extras(project.path, BASELINE_FILE, {"settings": []})
    run = project.run("--modeleval-baseline=baseline-1")
    assert f"{BASELINE_FILE}:1: settings" in run.output
    assert (run.status != 0, server.requests) == (True, [])
