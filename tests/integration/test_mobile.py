"""The mobile set: its published samples, its protocol's settings, and errors in its setup."""

import json
import re
import sys

import pytest
from command_line import run_cli
from fake_server import ScriptedResponse
from mobile_set import (
    GPQA_TASK,
    JUDGE,
    MATH_TASK,
    MODEL_INFO,
    ONCE,
    PUBLISHED_CONTROLS,
    create_reference_model,
    create_stub_datasets,
    get_extras,
    get_table_row,
    read_rows,
    select_backend,
    set_worker_timeout,
    share_math_worker,
)


@pytest.fixture(autouse=True)
def _prepare_stubs(project, server, monkeypatch):
    create_stub_datasets(project, server)
    share_math_worker(monkeypatch)


def test_the_reference_answers_score_100(project, server, published):
    select_backend(project, server, "llama.cpp")
    server.script = {"": create_reference_model(published)}
    run = project.run(f"--modeleval-datasets={published}", "--modeleval-tasks=bfcl,math500", ONCE)
    assert [(row["n_samples"], row["accuracy"]) for row in run.rows] == [
        (n, "1.0") for n in ("200", "200", "240", "500")
    ]
    assert get_table_row(run, "tiny:1b")[:7] == ["-", "-", "100.0", "-", "-", "-", "100.0"]
    assert "no overall score, because it lacks ifbench, omniscience, gpqa_diamond" in run.output
    assert "no judge" in get_extras(run)["math500", "default"]["departures"][1]
    assert "mobile set" not in run.output
    assert "Ranking: overall" not in run.output


def test_refusing_everything_scores_the_floor(project, server, published, capsys):
    server.installed["tiny:1b"], server.model_info = {"size": 2_500_000_000}, MODEL_INFO
    server.judge_controls = PUBLISHED_CONTROLS
    server.script = {"": "I don't know."}
    run = project.run(f"--modeleval-datasets={published}", "--modeleval-tasks=mobile", ONCE, JUDGE)
    run.outcome.assert_outcomes(passed=7)
    assert get_extras(run)["ifbench", "default"]["correct"] == 55
    scores = ["33.3", "18.7", "50.0", "0.0", "0.0"]
    assert get_table_row(run, "(floor)")[1:6] == get_table_row(run, "tiny:1b")[2:7] == scores
    assert get_table_row(run, "tiny:1b")[0] == get_table_row(run, "(floor)")[0] == "20.4"
    assert re.search(r"Ranking: mobile set\n.*\n +tiny:1b +1 +0.204 ", run.output)
    assert get_table_row(run, "tiny:1b", "Eligibility") == ["eligible", "2.50", "1.21", "3.71"]
    assert get_extras(run)["bfcl", "multi_turn"]["departures"] == [
        "1 repeat, not 5",
        "the server is ollama, not llama.cpp",
    ]
    assert "not the published" not in run.output  # the sample hashes equal those in released baselines
    assert [tag for event, tag in server.events if event == "load"] == ["tiny:1b", "small:3b"]
    assert "Mobile Device Benchmark Set" in run.summary
    assert "Within one minute" in run.page
    assert server.prompts.count(read_rows(published / "ifbench" / "IFBench_test.jsonl")[0]["prompt"]) == 1

    def report_with_second_run(*args):
        run_cli(["report", str(run.directory), str(project.run(GPQA_TASK, ONCE, *args).directory)])
        return capsys.readouterr().out

    assert re.search(
        r"tiny:1b \(16K\) +20.4 .*\n +tiny:1b \(64K\) +- ", report_with_second_run("--modeleval-num-ctx=65536")
    )
    project.write_candidates("- {tag: 'tiny:1b', think: true}")
    assert "tiny:1b (16K, reasoning on): no overall score" in report_with_second_run()
    project.write_candidates("- tag: tiny:1b")
    server.installed["tiny:1b"]["digest"] = "another"
    assert "no overall score, because its components come from different weights" in report_with_second_run()


def test_mobile_tasks_are_opt_in_and_a_user_task_overrides_their_names(project):
    assert "mobile tasks run only when named" in project.run().output
    project.write_calibration("s1")
    assert len(project.collect_ids()) == 1
    project.write_candidates("- {tag: 'tiny:1b', tasks: [Mobile]}")
    assert len(project.collect_ids()) == 7
    project.write_task("prompt: '{text}'\nscorer: exact", [{"text": "t", "label": "ok"}], name="math500")
    run = project.run(MATH_TASK)
    assert (run.row["accuracy"], "Mobile Device" in run.output) == ("1.0", False)
    (project.path / "datasets/math500/task.yaml").unlink()
    project.write_task("prompt: '{text}'\nscorer: exact", [{"text": "t", "label": "ok"}], name="mobile")
    assert project.collect_ids() == ["test_cell[tiny:1b][mobile][default][en]"]


def test_the_protocol_overrides_the_defaults_but_not_a_candidates_settings(project, server):
    project.write(
        "candidates.yaml",
        """
        defaults: {num_ctx: 2048, options: {temperature: 0.9, max_tokens: 50}}
        candidates:
          - {tag: 'tiny:1b', think: [false, true], quantization: q4_0}
          - {tag: 'small:3b', num_ctx: 8192, quantization: q8_0, options: {temperature: 0.3, max_tokens: 99, top_k: 1}}
        """,
    )
    run = project.run(GPQA_TASK, "--modeleval-samples=1")
    sent_options = [body["options"] for body in server.chats if "SECRET" in body["messages"][0]["content"]]
    names = "num_ctx", "num_predict", "temperature", "seed"
    assert [tuple(map(options.get, names)) for options in sent_options] == [
        (*settings, 42 + repeat)
        for settings in ((16384, 16384, 0), (16384, 16384, 0.6), (8192, 99, 0.3))
        for repeat in range(5)
    ]
    assert [row["model_tag"] for row in run.rows] == ["tiny:1b", "tiny:1b+think", "small:3b"]
    common = ["1 sample, not 198", "the server is ollama, not llama.cpp"]
    first, second, third = (json.loads(row["extras_json"])["departures"] for row in run.rows)
    assert (first, second) == (common, [common[0], "no reasoning was seen, though it is on", common[1]])
    assert set(third) - set(common) == {
        "a window of 8192 tokens, not 16384",
        "output is capped at 99 tokens",
        "the temperature is 0.3, not 0",
        "top_k is 1, not 40",
        "q8_0 is above 4 bits",
    }


def test_a_context_other_than_16k_is_a_deviation(project, server):
    server.ps["context_length"] = 32768
    server.script = {"SECRET": ScriptedResponse("Answer: A", tokens=32768)}
    run = project.run(GPQA_TASK, "--modeleval-num-ctx=65536")
    assert set(run.get_sample_values("outcome")) == {"out_of_tokens"}
    assert {server.chats[-1]["options"][name] for name in ("num_ctx", "num_predict")} == {65536}
    assert "a window of 32768 tokens, the limit of the model or its server, not 16384" in run.extras["departures"]


def test_out_of_tokens_is_wrong_and_counted_also_on_a_server_with_a_larger_context(project, server):
    select_backend(project, server, "llama.cpp")
    server.ps["context_length"] = 65536
    correct_reply = r"\boxed{7}"
    replies = iter(
        [
            ScriptedResponse(correct_reply, tokens=16354),
            ScriptedResponse(correct_reply, tokens=16355),
            ScriptedResponse(correct_reply, reason="length"),
            ScriptedResponse(correct_reply),
            ScriptedResponse("7"),
        ]
    )
    server.script = {"sum": lambda _: next(replies)}
    run = project.run(MATH_TASK, "--modeleval-samples=1")
    assert run.get_sample_values("outcome") == ["ok", "out_of_tokens", "out_of_tokens", "ok", "unparsable"]
    assert (run.row["accuracy"], run.row["n_samples"], get_table_row(run, "tiny:1b")[7:10]) == (
        "0.4",
        "1",
        ["2", "of", "5"],
    )
    assert not any("window" in text for text in run.extras["departures"])


def test_a_missing_package_error_names_the_install_command_and_the_other_tasks(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    run = project.run("--modeleval-tasks=math500,gpqa_diamond")
    assert "math500 needs the package math-verify; run: pip install 'pytest-modeleval[mobile]'" in run.output
    assert ("To run without math500: --modeleval-tasks=gpqa_diamond" in run.output, run.directory) == (True, None)


def test_missing_nltk_data_and_an_unknown_instruction_stop_the_run(project, published, monkeypatch):
    monkeypatch.delenv("NLTK_DATA", raising=False)
    project.write_dataset(
        "ifbench/own.jsonl", [{"key": 1, "prompt": "p", "instruction_id_list": ["no:such"], "kwargs": [{}]}]
    )
    assert "punkt_tab.zip: is missing, and --modeleval-offline" in project.run("--modeleval-tasks=ifbench").output
    for path in (published / "ifbench").glob("*.zip"):
        (project.path / "datasets/ifbench" / path.name).write_bytes(path.read_bytes())
    assert "own.jsonl:1: the checker does not know 'no:such'" in project.run("--modeleval-tasks=ifbench").output


def test_a_blank_problem_is_rejected(project):
    project.write_dataset("math500/test.jsonl", [{"problem": " ", "answer": "7"}])
    assert "test.jsonl:1: problem: is empty" in project.run(MATH_TASK).output


def test_a_worker_crash_during_data_validation_stops_the_run(project, published, monkeypatch):
    set_worker_timeout(monkeypatch, 1e-6)
    run = project.run(f"--modeleval-datasets={published}", "--modeleval-tasks=bfcl:multi_turn")
    assert ("the scorer crashed" in run.output, "INTERNALERROR" in run.output, run.directory) == (True, False, None)
