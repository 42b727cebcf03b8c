"""Scorers and tasks that the hooks in a conftest.py add."""

import pytest

ROWS = [{"id": "a", "q": "s1", "label": "yes"}, {"id": "b", "q": "s2", "label": "no"}]
CONFTEST = """
def starts_with(reply, q, label=None, length=1):
    assert q.startswith("s")
    return reply[:length] == label[:length]

def few_shot(q):
    return [{"role": "user", "content": "s0"}, {"role": "assistant", "content": "no"}, {"role": "user", "content": q}]

def pytest_modeleval_scorers():
    return {"starts_with": starts_with}

def pytest_modeleval_tasks():
    return {"hook_task": {"system": "Be brief.", "prompt": few_shot, "scorer": lambda reply: len(reply) / 10}}
"""


@pytest.mark.parametrize("xdist_options", [(), ("-n", "1")])
def test_hooks_add_scorers_and_tasks(project, server, xdist_options):
    project.write("conftest.py", CONFTEST)
    project.write_task('prompt: "{q}"\nscorer: {name: starts_with, length: 2}', ROWS)
    project.write_dataset("hook_task/dataset.jsonl", [{"q": "s1"}])
    server.script = {"s1": "yeah", "s2": "nah"}
    assert [(row["task"], row["accuracy"]) for row in project.run(*xdist_options).rows] == [
        ("hook_task", "0.4"),
        ("own", "0.5"),
    ]
    assert [message["role"] for message in server.chats[1]["messages"]] == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize(
    ("body", "message"),
    [("1 / 0", "raised ZeroDivisionError: division by zero (at "), ("None", "returned None"), ("85", "returned 85")],
)
def test_a_failing_scorer_is_an_error_and_the_replies_are_stored(project, body, message):
    project.write("conftest.py", f"def pytest_modeleval_scorers(): return {{'mine': lambda reply: {body}}}")
    project.write_task('prompt: "{q}"\nscorer: mine', ROWS)
    run = project.run()
    assert (run.row["accuracy"], run.get_sample_values("reply")) == ("", ["ok", "ok"])
    assert message in run.row["error"]
    dry_run = project.run("--modeleval-plan")
    assert dry_run.status == 1
    assert message in dry_run.output


def test_a_hook_cannot_reuse_a_built_in_name(project):
    project.write("conftest.py", "def pytest_modeleval_scorers(): return {'Exact': lambda reply: 1}")
    assert "the name 'Exact' is already registered" in project.run().output
