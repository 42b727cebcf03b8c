"""The inputs of `modeleval report`: merged runs, unfinished runs, edited CSVs and `--against`."""

import csv
import json
import re

import pytest
from stored_results import make_error_result, make_result


def test_merge_uses_the_newest_measured_row_and_reports_it(store_run, report):
    old, new = (
        make_result("a", range(incorrect), run_date=f"2027-01-0{day} 00:00:00 UTC")
        for incorrect, day in ((0, 1), (20, 2))
    )
    page = report.run(
        store_run(new), store_run(make_error_result("a", run_date="2027-01-03 00:00:00 UTC")), store_run(old)
    )
    assert page.get_column("rooms", "accuracy") == ["0.900"]
    assert "the newest row with an accuracy is used" in page.markdown
    assert "A later run did not measure [a][rooms][default][en]" in page.text


def test_against_compares_runs_and_does_not_gate_on_a_third_party_csv(store_run, report, tmp_path):
    run = store_run(make_result("a", range(20)))
    row = report.run(run, "--against", store_run(make_result("a"))).get_table("Failures")[0]
    assert (row["verdict"], row["old"], row["new"]) == ("drift", "1.000", "0.900")
    third_party_csv = tmp_path / "third_party.csv"
    third_party_csv.write_text("model_tag,task,mode,n_samples,accuracy\na,rooms,default,100,0.99\n")
    page = report.run(run, "--against", third_party_csv)
    row = page.get_table("Baseline comparison")[0]
    assert (row["verdict"], row["old"], row["new"]) == ("not gated", "0.990", "0.900")
    assert page.markdown.startswith("**Compared, not gated")


def test_unfinished_run_is_read_up_to_its_last_complete_record(store_run, report):
    directory = store_run(make_result("a"))
    metadata = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(metadata | {"finished": None}))
    with (directory / "samples.jsonl").open("a") as file:
        file.write('{"model_tag": "b", "ta')
    assert "did not finish" in report.run(directory).markdown


def rewrite_csv(path, transform, **dialect):
    with path.open(newline="") as file:
        rows = transform(list(csv.reader(file)))
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(rows)


@pytest.mark.parametrize(
    ("transform", "separator"),
    [
        (lambda rows: [["Results, May"], [], [name.upper() for name in rows[0]], [""] * 3, *rows[1:]], ","),
        (lambda rows: [[re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", value) for value in row] for row in rows], ";"),
        (lambda rows: [[f" {value} " for value in reversed(row)] for row in rows], "\t"),
        (lambda rows: [*rows[:2], rows[0], *rows[2:]], ","),
        (
            lambda rows: [[{"1234.5": "1,234.5", "7481": "7,481"}.get(value, value) for value in row] for row in rows],
            ",",
        ),
        (lambda rows: [rows[0], ["EN" if value == "en" else value for value in rows[1]], *rows[2:]], ","),
    ],
)
def test_csv_saved_by_a_spreadsheet_gives_the_same_report(store_run, report, transform, separator):
    rows = make_result("a", range(25), e2e_p50_ms=1234.5), make_result("b", vram_resident_mb=7481)
    path = store_run(*rows, make_error_result("c")) / "results.csv"
    expected_text = report.run(path).text
    rewrite_csv(path, transform, delimiter=separator)
    assert report.run(path).text == expected_text


def test_error_names_the_invalid_argument(store_run, report, tmp_path):
    directory = store_run(make_result("a"))
    assert "no such file" in report.get_error(tmp_path / "absent")
    assert "--tolerance: expected a fraction" in report.get_error(directory, "--against", directory, "--tolerance=5")
    assert "need --against" in report.get_error(directory, "--tolerance=0")
    (directory / "report.html").write_text("the run's own")
    assert "give --output another directory" in report.get_error(directory, "--output", directory)
    (directory / "samples.jsonl").write_text("")
    assert "has 0 of the 200 samples" in report.get_error(directory)
