"""Nothing of a cell is sent to a cloud model or a cloud judge unless the cell's own test runs."""

import pytest

SKIPPING_FIXTURE = """
    import pytest

    @pytest.fixture
    def precondition(cell):
        if cell.task == "second":
            pytest.skip()
"""
JUDGE = "--modeleval-judge=small:3b"
REMOTE_ENTRY = {"remote_host": "https://ollama.example"}


@pytest.fixture(autouse=True)
def _create_judged_tasks(project, server):
    for name in ("first", "second"):
        project.write_task(
            "prompt: '{q}'\nlabel: none\nscorer: {name: judge, rubric: R}", [{"q": f"{name} sample"}], name
        )
    project.write("conftest.py", SKIPPING_FIXTURE)
    project.write("bench/test_models.py", "def test_cell(precondition, result): pass")
    server.script = {'"reply"': "pass"}


def list_recipients(server, text):
    return {body["model"] for body in server.chats if text in str(body["messages"])}


@pytest.mark.parametrize(("keys", "entry"), [(", cloud: true", {}), ("", REMOTE_ENTRY)], ids=["cloud", "remote-host"])
def test_a_skipped_judged_cell_is_not_sent_to_a_cloud_model(project, server, keys, entry):
    project.write_candidates(f"- {{tag: 'tiny:1b'{keys}}}")
    server.installed["tiny:1b"] = entry
    project.run(JUDGE, "--modeleval-model=tiny:1b").outcome.assert_outcomes(passed=1, skipped=1)
    assert list_recipients(server, "first sample") == {"tiny:1b", "small:3b"}
    assert list_recipients(server, "second sample") == set()


def test_a_cell_after_exitfirst_is_not_sent_to_a_cloud_model(project, server):
    server.installed["tiny:1b"] = REMOTE_ENTRY
    project.write("bench/test_models.py", "def test_cell(result): assert False")
    project.run(JUDGE, "--modeleval-model=tiny:1b", "-x").outcome.assert_outcomes(failed=1)
    assert list_recipients(server, "second sample") == set()


def test_a_skipping_fixture_is_set_up_before_result_and_model(project, server):
    server.installed["tiny:1b"] = REMOTE_ENTRY
    project.write("bench/test_models.py", "def test_cell(model, result, precondition): pass")
    project.run(JUDGE, "--modeleval-model=tiny:1b").outcome.assert_outcomes(passed=1, skipped=1)
    assert list_recipients(server, "second sample") == set()


def test_a_cloud_judge_gets_nothing_of_a_prefetched_local_cell_that_is_skipped(project, server):
    server.installed["small:3b"] = REMOTE_ENTRY
    project.run(JUDGE).outcome.assert_outcomes(passed=1, skipped=1)
    assert list_recipients(server, "second sample") == {"tiny:1b"}
    assert sum("A banana." in prompt for prompt in server.prompts) == 1  # the control case of the first cell
