"""The order of the tests, and the number of model loads that results from it."""

import pytest


def test_candidates_with_one_model_key_are_adjacent(project):
    project.write_calibration("a")
    project.write_candidates(
        """
        - {name: first, tag: a}
        - {name: longer, tag: a, num_ctx: 8192}
        - {name: other, tag: b}
        - {name: warm, tag: a, options: {temperature: 0.5}}
        """
    )
    project.write("bench/test_models.py", "def test_model(model): pass\ndef test_cell(result): pass")
    assert project.collect_ids() == [
        node_id
        for name in ("first", "warm", "longer", "other")
        for node_id in (f"test_cell[{name}][calibration][default][en]", f"test_model[{name}]")
    ]


def test_cells_with_a_task_context_length_follow_the_other_cells_of_all_think_variants(project):
    project.write_calibration("a")
    project.write_candidates("- {tag: a, think: [false, true], tasks: [ifbench, calibration]}")
    assert [node_id.split("][")[:2] for node_id in project.collect_ids()] == [
        ["test_cell[a", "calibration"],
        ["test_cell[a+think", "calibration"],
        ["test_cell[a", "ifbench"],
        ["test_cell[a+think", "ifbench"],
    ]


@pytest.mark.parametrize("worker_arguments", [(), ("-n", "2")])
def test_each_cell_is_evaluated_once_and_each_model_key_is_loaded_once(project, server, worker_arguments):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b\n- {name: warm, tag: 'tiny:1b', options: {seed: 1}}")
    project.write_calibration("apple")
    server.script = {"apple": "yes", "ping": "pong"}
    project.write(
        "bench/test_more.py",
        """
        import pytest

        def test_user_code(model):
            assert model.tag in ("tiny:1b", "small:3b") and model.url.startswith("http://127.0.0.1:")
            assert model.chat("ping").text == "pong"

        @pytest.mark.parametrize("minimum", [0.5, 0.9])
        def test_minimum_accuracy(model, result, cell, minimum):
            assert result.accuracy > minimum and result.model_tag == cell.model
            assert model.tag == cell.model.replace("warm", "tiny:1b")
            assert [sample.reply for sample in result.samples] == ["yes"]
        """,
    )
    run = project.run(*worker_arguments)
    run.outcome.assert_outcomes(passed=12)
    assert sum("apple" in prompt for prompt in server.prompts) == len(run.rows) == 3
    assert [kind for kind, _ in server.events] == ["load", "unload", "load", "unload"]


def test_slowest_model_runs_first_on_workers_only(project, server):
    def list_requested_models():
        return list(dict.fromkeys(body["model"] for body in server.chats))

    server.installed |= {"big:70b": {}, "plain": {}}
    project.write_calibration("s1", "s2", "s3", "s4")
    project.write_calibration("s1", language="de")
    project.write_candidates(
        """
        - {tag: 'tiny:1b'}
        - {tag: 'small:3b', samples: 1, languages: [en]}
        - {tag: plain, size_b: 8}
        - {tag: 'big:70b', languages: [de]}
        """
    )
    project.run()
    assert list_requested_models() == ["tiny:1b", "small:3b", "plain", "big:70b"]
    server.requests.clear()
    project.run("-n", "1")
    assert list_requested_models() == ["big:70b", "plain", "tiny:1b", "small:3b"]
