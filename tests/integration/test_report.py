"""The report that a run writes, and the `modeleval report` command."""

import csv
import re
from pathlib import Path

import pytest
from fake_server import MIB, ScriptedResponse
from project import MEMPALACE, read_csv
from report_page import Page, ReportCommand

UNSAFE_TEXT = (
    "<script>alert(1)</script> **bold** [a](http://evil.example) @octocat `x` | \x1b]0;t\x07 \u202e\n::error::x"
)


@pytest.fixture
def report(tmp_path, capsys):
    return ReportCommand(tmp_path / "out", capsys)


def test_command_reproduces_the_report_of_the_run(project, server, report):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    project.write_calibration("s1", "s2")
    project.write_calibration("s1", language="de")
    server.set_correct_samples("s1", "s2")
    server.ps["size_vram"] = 100 * MIB
    project.record_baseline()
    server.set_correct_samples("s1")
    run = project.run_gate("--modeleval-ready-accuracy=0.5")
    page = report.run(run.directory)
    assert (page.markdown, page.text) == (run.summary, Page(run.page).text)
    assert page.terminal.rpartition("-- Cells")[2].partition("Summary: ")[0] in run.output
    assert {link[1:] for link in page.links} <= page.ids
    assert re.search(r"s2: 1.00 -> 0.00 input Text: s2.*expected yes old reply yes new reply no", page.text, re.S)


def test_run_writes_a_page_without_pytest_html(project):
    project.write_calibration("s1")
    assert Page(project.run("-p", "no:html").page).get_column("calibration", "accuracy") == ["0.000"]


def test_run_directory_of_the_first_release_is_readable(report):
    page = report.run(Path(__file__).parents[1] / "compatibility" / "stored" / "run-1")
    assert page.get_column("calibration", "accuracy") == ["0.750"]
    assert "s4: 0.00 reply no" in page.text


def test_replies_and_ids_are_escaped_in_every_format(project, server, report):
    rows = [
        {"id": name, "text": text, "classes": ["yes", "no"], "label": "yes"}
        for name, text in ((UNSAFE_TEXT, "secret"),)
    ]
    project.write_dataset("calibration/dataset.jsonl", [*rows, rows[0] | {"id": "@octocat"}])
    project.write_calibration("s1", language="de")
    server.script = {"": "yes"}
    project.record_baseline()
    server.script = {
        "secret": "REPLY" + UNSAFE_TEXT + "\ud800",
        "s1": ScriptedResponse(status=400, error="ERROR" + UNSAFE_TEXT),
    }
    run = project.run_gate("--junitxml=junit.xml", "--modeleval-fresh")
    page = report.run(run.directory)
    assert "REPLY<script>alert(1)</script> **bold**" in page.text
    assert not {"script", "img"} & set(page.tags)
    assert "<script>alert" not in run.page + (project.path / "junit.xml").read_text()
    for text in (run.output, page.terminal, run.summary, page.text, (project.path / "junit.xml").read_text()):
        assert not set("\x1b\x07\u202e") & set(text)
    assert "\n::error" not in run.output + page.terminal
    assert not re.search("REPLY|ERROR|secret", run.summary)
    assert "`@octocat`" in run.summary
    assert not re.search(r"[@<[]|\*\*bold", re.sub(r"`[^`]*`|^    .*", "", run.summary, flags=re.M))


@pytest.mark.parametrize(
    ("task", "mode"), [(UNSAFE_TEXT, "default"), ("calibration", UNSAFE_TEXT)], ids=["task", "mode"]
)
def test_csv_text_is_escaped_in_every_format(tmp_path, report, task, mode):
    path = tmp_path / "third_party.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["model_tag", "task", "mode", "language", "n_samples", "accuracy", "e2e_p50_ms", "host"],
                *([name, task, mode, '"><img src=x>', 30, 0.5, 9, UNSAFE_TEXT] for name in (UNSAFE_TEXT, "'=1+1")),
            ]
        )
    page = report.run(path)
    assert not {"script", "img"} & set(page.tags)
    assert "=1+1" in page.get_column("Languages", "model")
    assert not set("\x1b\x07") & set(page.terminal + page.markdown)
    assert not re.search(r"[@<[]|http|\*\*bold", re.sub(r"`[^`]*`", "", page.markdown))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,t,m,9,61,,", "x.csv:2: accuracy: '61' is not a fraction"),
        ('a,t,m,9,1,"1,234",', "e2e_p50_ms: '1,234' is not a plain number"),
        ("a,t,m,9,nan,,", "accuracy: 'nan'"),
        ("a,t,m,9,0.5,,01/02/2027", "run_date: '01/02/2027' is not a date"),
        ("a,t,m,9,0,5,12,2027-01-01", "has 8 cells"),
        (",t,m,9,0.5,,", "'model_tag' is missing"),
        ("", "contains no results"),
    ],
)
def test_invalid_csv_is_rejected_with_its_line_number(tmp_path, report, row, message):
    (tmp_path / "x.csv").write_text(f"model_tag,task,mode,n_samples,accuracy,e2e_p50_ms,run_date\n{row}\n")
    assert message in report.get_error(tmp_path / "x.csv")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not MEMPALACE.exists(), reason="needs MemPalace's results in ../shared")
def test_rankings_match_mempalace_results(report):
    paths = sorted((MEMPALACE / "results").glob("*.csv"))
    rows = sorted((row for path in paths for row in read_csv(path)), key=lambda row: row["run_date"])
    accuracies = {
        (row["task"], row["mode"], row["model_tag"]): float(row["accuracy"]) for row in rows if not row["error"]
    }
    page = report.run(*paths)
    assert (len(paths), page.text) == (5, report.run(MEMPALACE / "results").text)
    for task, mode in {key[:2] for key in accuracies}:
        expected = sorted((-accuracy, key[2]) for key, accuracy in accuracies.items() if key[:2] == (task, mode))
        table = page.get_table(task if mode == "default" else f"{task}:{mode}")
        assert [(row["model"], row["accuracy"]) for row in table] == [
            (name, f"{-score:.3f}") for score, name in expected
        ]
    cloud = next(table for table in page.tables["Speed"] if table[1][0].endswith("cloud"))
    assert {row[3] for row in cloud[1:]} == {"-"}  # a TTFT of 0 is read as not measured
    assert not any("cloud" in name for name in page.get_column("Memory", "model"))
    assert "different numbers of samples" in page.markdown
    assert "| `kimi-k2:1t-cloud` | error |" in page.markdown
