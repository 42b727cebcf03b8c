"""The verdicts of `assert result == baseline`, and its failure message."""

import json
from xml.etree import ElementTree

import pytest
from fake_server import MIB
from gate_project import SAMPLE_IDS, record_calibration, run_pytest
from project import Run

SAMPLING_CANDIDATE = "- {tag: 'tiny:1b', options: {temperature: 0.7}}"


def test_each_gate_kind_applies_its_threshold(project, server):
    sample_ids = [f"s{index}" for index in range(100)]
    record_calibration(project, server, sample_ids[:90], sample_ids)
    cases = [
        ((), 90, "ok"),
        ((), 89, "ok"),  # exactly the tolerance of one point
        ((), 88, "drift"),
        ((), 100, "ok"),
        (("--modeleval-tolerance=0.05",), 85, "ok"),
        (("--modeleval-tolerance=0",), 89, "drift"),
        (("--modeleval-gate=drift",), 91, "ok"),
        (("--modeleval-gate=Drift",), 92, "drift"),
        (("--modeleval-gate=drift",), 88, "drift"),
        (("--modeleval-gate=significant",), 85, "ok"),  # p = 1/32
        (("--modeleval-gate=significant",), 84, "drift"),
    ]
    for options, correct_count, expected_status in cases:
        server.set_correct_samples(*sample_ids[:correct_count])
        server.installed["tiny:1b"] = {"digest": f"correct-{correct_count}"}
        run = project.run_gate(*options)
        has_drifted = expected_status == "drift"
        assert run.row["status"] == expected_status, (options, correct_count)
        run.outcome.assert_outcomes(passed=int(not has_drifted), failed=int(has_drifted))
        assert run.summary.startswith("**Gate failed" if has_drifted else "**Gate passed")


def test_invalid_gate_options_are_rejected(project, server):
    record_calibration(project, server)
    for option in ("tolerance=1", "tolerance=-0.1", "tolerance=5%", "tolerance=nan", "gate=loose"):
        run = project.run_gate(f"--modeleval-{option}")
        assert run.status != 0, option
        assert f"--modeleval-{option.partition('=')[0]}:" in run.output


def test_added_and_unselected_samples_are_not_a_drift(project, server):
    record_calibration(project, server, SAMPLE_IDS[5:])
    assert project.run_gate("--modeleval-samples=3").status == 0
    project.write_calibration("new1", "new2", *SAMPLE_IDS)
    run = project.run_gate()
    assert (run.status, run.row["n_samples"], run.extras["gate"]["n"]) == (0, "12", 10)
    assert "2 attempts not in the baseline" in run.summary.splitlines()[0]
    assert "none of these samples is in the baseline" in project.run_gate("--modeleval-samples=2").output


@pytest.mark.parametrize("xdist_arguments", [(), ("-n", "1")])
def test_failure_message_lists_changes_and_flipped_samples(project, server, monkeypatch, xdist_arguments):
    server.ps["size_vram"] = 400 * MIB
    record_calibration(project, server)
    server.set_correct_samples(*SAMPLE_IDS[2:])
    server.installed["tiny:1b"] = {"digest": "d-other"}
    server.template, server.ps["size_vram"] = "{{ .Other }}", 480 * MIB
    monkeypatch.setattr("fake_server._Handler._api_version", lambda *_: {"version": "1.0.0"})
    project.write_candidates("- {tag: 'tiny:1b', options: {top_k: 5}}")
    project.write("datasets/calibration/task.yaml", "system: Guess.")
    run = project.run_gate("--junitxml=junit.xml", *xdist_arguments)
    run.outcome.stdout.fnmatch_lines(
        [
            "E*assert result == baseline: accuracy fell by 20.0 points; the tolerance is 1.0 points",
            "Accuracy: 1.000 -> 0.800 on 10 samples; * paired interval: -20.0 (-47.? to +19.?)",
            "  weights digest: d-tiny:1b -> d-other",
            "  server version: 0.99.0 -> 1.0.0",
            "  template: * -> *",
            "  setting top_k: 40 -> 5",
            "  prompt: reworded",
            "  resident VRAM: 400 -> 480 MiB",
            "  sample s0: 1.00 -> 0.00",
            '    input:     "Text: s0*Which class?"',
            '    expected:  "yes"',
            '    old reply: "yes"',
            '    new reply: "no"',
        ]
    )
    case = ElementTree.parse(project.path / "junit.xml").find(".//testcase")
    assert "old reply" in case.find("failure").text
    properties = {element.get("name"): element.get("value") for element in case.iter("property")}
    assert (properties["accuracy"], properties["status"], properties["tps_p50"]) == ("0.8", "drift", "20.0")


def test_printed_commands_rerun_and_record_only_the_failed_cell(project, server, monkeypatch):
    project.write_calibration("s0", language="de")
    record_calibration(project, server)
    server.set_correct_samples("s0")
    monkeypatch.chdir(project.path / "bench")
    run = Run(project, run_pytest(project, ["--modeleval-baseline=../baseline"]))
    run_pytest(project, run.find_command("[en]")).assert_outcomes(failed=1)
    run_pytest(project, run.find_command("update-baseline")).assert_outcomes(passed=1)
    run_pytest(project, run.find_command("[en]")).assert_outcomes(passed=1)


def test_printed_command_keeps_the_ini_file_and_downloads_a_missing_model(project, server):
    record_calibration(project, server)
    project.write("ci.ini", "[pytest]\nmodeleval_baseline = baseline")
    del server.installed["tiny:1b"]
    server.pullable["tiny:1b"] = 10
    server.set_correct_samples()
    run_pytest(project, project.run("-c", "ci.ini").find_command("[en]")).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("candidate", "arguments"), [(SAMPLING_CANDIDATE, ()), ("- {tag: 'tiny:1b', cloud: true}", ("-m", "cloud"))]
)
def test_unrepeatable_replies_get_the_paired_test(project, server, candidate, arguments):
    project.write_candidates(candidate)
    record_calibration(project, server, arguments=arguments)
    server.set_correct_samples(*SAMPLE_IDS[3:])
    run = project.run_gate(*arguments)
    assert (run.status, len(server.chats)) == (0, 1 + 10)
    assert run.summary.startswith("**Gate passed: 1 cannot tell")
    assert "the minimum detectable drop is 60.0 points" in run.output
    server.set_correct_samples(*SAMPLE_IDS[6:])
    project.run_gate(*arguments).outcome.assert_outcomes(failed=1)


def test_significance_level_is_corrected_for_the_cell_count(project, server):
    project.write_candidates(SAMPLING_CANDIDATE)
    project.write_calibration("s0", language="de")
    record_calibration(project, server)
    server.set_correct_samples(*SAMPLE_IDS[:4])  # p = 1/64
    project.run_gate("-k", "[en]").outcome.assert_outcomes(failed=1)
    project.run_gate().outcome.assert_outcomes(passed=2)


def test_repeats_show_their_range_and_are_paired_one_to_one(project, server):
    project.write_candidates(SAMPLING_CANDIDATE)
    record_calibration(project, server, arguments=["--modeleval-repeats=2"])
    server.script = {"": lambda body: "no" if body["options"]["seed"] == 44 else "yes"}
    run = project.run_gate("--modeleval-repeats=3")
    assert "10 attempts not in the baseline" in run.summary.splitlines()[0]
    assert "repeats range from 0.000 to 1.000" in run.summary
    assert (run.extras["gate"]["old"], run.extras["gate"]["new"]) == (1, 1)


def test_accelerator_change_gets_the_paired_test_only_with_equal_weights_and_the_drop_gate(project, server):
    record_calibration(project, server)
    server.ps["size_vram"] = 500 * MIB
    server.set_correct_samples(*SAMPLE_IDS[1:])
    runs = [project.run_gate(), project.run_gate("--modeleval-gate=drift")]
    server.installed["tiny:1b"] = {"digest": "other"}
    runs.append(project.run_gate())
    assert [run.status for run in runs] == [0, 1, 1]
    assert all("accelerator: " in run.output for run in runs)


@pytest.mark.parametrize(
    ("index_offset", "expected_status"), [(2, 1), (0, 0)], ids=["distinct samples", "same samples"]
)
def test_pooled_verdict_detects_a_small_drop_in_every_language(project, server, index_offset, expected_status):
    project.write_candidates(SAMPLING_CANDIDATE)
    incorrect_texts = []
    for language_index, language in enumerate(["en", "de", "fr", "es"]):
        texts = [f"{language}{index}" for index in range(10)]
        rows = [
            {"id": index, "text": text, "classes": ["yes", "no"], "label": "yes"} for index, text in enumerate(texts)
        ]
        project.write_dataset(f"calibration/dataset.{language}.jsonl", rows)
        incorrect_texts += texts[index_offset * language_index :][:2]
    server.script = {"": "yes"}
    project.record_baseline()
    server.script = {f"Text: {text}\n": "no" for text in incorrect_texts} | {"": "yes"}
    for xdist_arguments in ((), ("-n", "1")):
        run = project.run_gate("--modeleval-fresh", *xdist_arguments)
        run.outcome.assert_outcomes(passed=4)
        assert run.status == expected_status == json.loads((run.directory / "run.json").read_text())["exit_status"]
        assert ("the pooled verdict fails for 1 model" in run.summary) == bool(expected_status)


def test_scores_from_another_embedder_are_not_compared(project, server):
    project.write_dataset(
        "room_classification/dataset.jsonl", [{"agent": "a", "session_summary": "b", "preferred_open_label": "c"}]
    )
    arguments = "--modeleval-tasks=room_classification:open", "--modeleval-embed-model=ollama:small:3b"
    project.record_baseline(*arguments)
    assert project.run_gate(*arguments).status == 0
    run = project.run_gate(arguments[0], "--modeleval-embed-model=ollama:tiny:1b")
    assert (run.status, "embedder: ollama:small:3b -> ollama:tiny:1b" in run.output) == (1, True)
    server.installed["small:3b"] = {"digest": "retrained"}
    assert "embedder's digest: d-small:3b -> retrained" in project.run_gate(*arguments).output


def test_run_directory_and_its_csv_can_be_baselines(project, server):
    project.write_calibration(*SAMPLE_IDS)
    server.set_correct_samples(*SAMPLE_IDS)
    directory = project.run().directory
    directory_option, csv_option = f"--modeleval-baseline={directory}", f"--modeleval-baseline={directory}/results.csv"
    assert (project.run(directory_option).status, project.run(csv_option).status) == (0, 0)
    assert project.run(directory_option, "--modeleval-samples=5").status == 0
    partial_run = project.run(csv_option, "--modeleval-samples=5")
    assert (partial_run.status, "no data hash matches" in partial_run.output) == (1, True)
    server.set_correct_samples(*SAMPLE_IDS[1:])
    assert "sample s0: 1.00 -> 0.00" in project.run(directory_option).output
    run = project.run(csv_option)
    assert (run.row["status"], "unpaired interval" in run.output) == ("drift", True)
    assert run_pytest(project, run.find_command("update-baseline")).ret == 0


def test_csv_that_the_run_appends_to_is_rejected_as_a_baseline(project):
    project.write_calibration("s0")
    project.run("--modeleval-csv=all-{language}.csv")
    run = project.run("--modeleval-csv=all-{language}.csv", "--modeleval-baseline=bench/../all-en.csv")
    assert (run.status != 0, "would follow every drift" in run.output) == (True, True)


def test_third_party_csv_is_rejected_as_a_baseline(project):
    project.write_calibration("s0")
    project.write("third_party.csv", "model_tag,task,mode,n_samples,accuracy\ntiny:1b,calibration,default,1,0\n")
    run = project.run("--modeleval-baseline=third_party.csv")
    assert (run.status != 0, "modeleval report --against" in run.output) == (True, True)


def test_headline_mentions_other_failed_tests(project, server):
    record_calibration(project, server)
    project.write("bench/test_own.py", "def test_own(result): assert result.e2e_p50_ms < 0")
    assert "Other tests of the run failed" in project.run_gate().summary.splitlines()[0]
