"""Cells whose tests have a skip, skipif or xfail mark."""

import pytest

JUDGED_TASK = "prompt: '{q}'\nlabel: none\nscorer: {name: judge, rubric: It is kind.}"


def mark_judged_cells(project, mark):
    project.write(
        "conftest.py",
        f"""
        import pytest

        def pytest_markeval_namespace():
            return {{"is_disabled": True}}

        def pytest_itemcollected(item):
            if "[own]" in item.name:
                item.add_marker(pytest.mark.{mark})
        """,
    )


@pytest.fixture(autouse=True)
def _write_datasets(project):
    project.write_calibration("s1")
    project.write_task(JUDGED_TASK, [{"q": "judged question"}])


@pytest.mark.parametrize(
    ("mark", "outcome"),
    [
        ("skip", "skipped"),
        ("skipif(True, reason='off')", "skipped"),
        ("skipif('is_disabled and sys.platform')", "skipped"),
        ("xfail('True', run=False)", "xfailed"),
        ("skipif('undefined_name')", "errors"),
    ],
)
def test_judged_cell_that_cannot_run_needs_no_judge_and_sends_nothing(project, server, mark, outcome):
    mark_judged_cells(project, mark)
    run = project.run()
    run.outcome.assert_outcomes(passed=1, **{outcome: 1})
    assert "needs a judge" not in run.output
    assert not any("judged question" in prompt for prompt in server.prompts)


@pytest.mark.parametrize(
    ("mark", "arguments"),
    [("skipif('False')", ()), ("xfail('False', run=False)", ()), ("xfail(run=False)", ("--runxfail",))],
)
def test_judged_cell_with_an_inactive_mark_needs_a_judge(project, server, mark, arguments):
    mark_judged_cells(project, mark)
    assert ("needs a judge" in project.run(*arguments).output, server.requests) == (True, [])


def test_false_string_condition_adds_no_model_load(project, server):
    for language in ("de", "fr"):
        project.write_dataset(f"own/dataset.{language}.jsonl", [{"q": language}])
    mark_judged_cells(project, "skipif('False')")
    server.script = {'"reply"': "pass"}
    project.run("--modeleval-judge=small:3b").outcome.assert_outcomes(passed=4)
    assert [tag for kind, tag in server.events if kind == "load"] == ["tiny:1b", "small:3b"]
