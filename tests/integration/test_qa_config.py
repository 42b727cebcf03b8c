"""--modeleval-qa-config."""

import json

import pytest
from fake_server import ScriptedResponse
from project import DISABLED_PLUGIN_ARGUMENTS, Run

ROWS = [
    {"input": "问一", "context": "甲" * 1500 + "乙" * 1500, "answers": ["10年。", "十年"]},
    {"input": "问二", "context": "北京", "answers": "北京"},
]
CONFIG_TEMPLATE = """\
[model]
provider = "{provider}"
base_url = "{url}"
model_name = "tiny:1b"
api_key_env = "UNSET_KEY"

[eval]
dataset_path = "data/qa.jsonl"
output_path = "out/pred.jsonl"
"""


@pytest.fixture
def write_config(project, server):
    """Return a function that writes job/config.toml and its dataset, and returns the option that selects it."""

    def write_config(extra_text="", provider="ollama", path="", edit=("", "")):
        project.write("job/data/qa.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))
        project.write(
            "job/config.toml",
            (CONFIG_TEMPLATE.format(provider=provider, url=server.url + path) + extra_text).replace(*edit),
        )
        return "--modeleval-qa-config=job/config.toml"

    server.script = {"问一": "历时10年。", "问二": ScriptedResponse("北京", reason="length")}
    return write_config


def read_predictions(project):
    return [json.loads(line) for line in (project.path / "job/out/pred.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("path", ["", "/v1/"])
@pytest.mark.parametrize(
    ("provider", "route"), [("ollama", "/api/chat"), ("openai_compatible", "/v1/chat/completions")]
)
def test_config_writes_predictions_and_prints_the_score(project, server, write_config, provider, route, path):
    project.write("pytest.ini", "[pytest]\nmodeleval_languages = en")
    run = project.run(write_config(provider=provider, path=path))
    assert (run.status, "\nF1 score: 90.0\n" in run.output, bool(server.get_request_bodies(route))) == (0, True, True)
    assert read_predictions(project) == [
        {"pred": "历时10年。", "answers": ["10年。", "十年"]},
        {"pred": "北京", "answers": ["北京"]},
    ]


@pytest.mark.parametrize("worker_arguments", [(), ("-n", "1")])
def test_config_needs_no_project(project, write_config, worker_arguments):
    project.write("bench/test_models.py", "def test_other(): assert False")
    (project.path / "candidates.yaml").unlink()
    run = Run(
        project, project.pytester.runpytest_inprocess(write_config(), *DISABLED_PLUGIN_ARGUMENTS, *worker_arguments)
    )
    run.outcome.assert_outcomes(passed=1)
    assert "F1 score: 90.0" in run.output


def test_every_key_has_its_effect(project, server, write_config, monkeypatch):
    monkeypatch.setenv("QA_KEY", "sk-1")
    extra_text = 'max_context_length = 4\nprompt_template = "{context}|{input}"\n[scoring]\nuse_jieba = false\n'
    extra_text += 'remove_punctuation = false\nuser_dict = ""'
    run = project.run(write_config(extra_text, edit=('"UNSET_KEY"', '"QA_KEY"\nmax_tokens = 9\ntemperature = 0.5')))
    options = server.chats[1]["options"]
    assert (server.prompts[1], options["num_predict"], options["temperature"]) == ("甲甲乙乙|问一", 9, 0.5)
    assert (run.get_sample_values("score")[0], server.headers[-1]["Authorization"]) == (0.8, "Bearer sk-1")
    assert run.samples[0]["details"]["precision"] == 4 / 6


def test_num_ctx_grows_with_the_prompts(project, server, write_config):
    project.run(write_config("max_context_length = 1000000"))
    assert server.chats[1]["options"]["num_ctx"] == 5120


def test_failed_run_keeps_the_earlier_predictions_and_prints_no_score(project, server, write_config):
    project.run(write_config())
    server.script["问二"] = ScriptedResponse(status=400, error="no")
    run = project.run(write_config())
    assert (run.status, "F1 score" in run.output, len(read_predictions(project))) == (1, False, 2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("out/pred.jsonl", "out/../data/qa.jsonl"), "config.toml:9: output_path: is the input qa.jsonl"),
        (("out/pred.jsonl", "link"), "config.toml:9: output_path: is the input qa.jsonl"),
        (("out/pred.jsonl", "config.toml"), "config.toml:9: output_path: is the input config.toml"),
        (("out/pred.jsonl", "data"), "cannot be a file"),
        (("dataset_path", "datset_path"), "config.toml:8: unknown key 'datset_path'; did you mean 'dataset_path'?"),
        (('api_key_env = "UNSET_KEY"', 'api_key = "sk-hunter2"'), "config.toml:5: unknown key 'api_key'"),
        (('"UNSET_KEY"', '"sk-hunter2"'), "config.toml:5: model.api_key_env: expected the name"),
        (('"ollama"', '"olama"'), "config.toml:2: model.provider: Input should be 'ollama' or"),
        (("[eval]", "[eval"), "config.toml:7: not valid TOML"),
        (("[eval]", '[eval]\nprompt_template = "{question}"'), "config.toml:8: prompt_template: unknown placeholder"),
        (("[eval]", '[scoring]\nuser_dict = "no.txt"\n[eval]'), "no.txt: cannot be read"),
        (("qa.jsonl", "no.jsonl"), "no.jsonl: cannot be read"),
    ],
)
def test_invalid_config_is_rejected_before_any_request(project, server, write_config, edit, message):
    option = write_config(edit=edit)
    (project.path / "job/link").symlink_to("data/qa.jsonl")
    run = project.run(option)
    assert message in run.output
    assert (run.status != 0, server.requests, "hunter2" in run.output) == (True, [], False)


def test_resume_restores_the_config_and_writes_the_predictions(project, server, write_config):
    option = write_config()
    server.script["问二"] = ScriptedResponse(status=400, error="no")
    first = Run(project, project.pytester.runpytest_inprocess(option, *DISABLED_PLUGIN_ARGUMENTS))
    server.script["问二"] = "北京"
    outcome = project.pytester.runpytest_inprocess(f"--modeleval-resume={first.directory}", *DISABLED_PLUGIN_ARGUMENTS)
    outcome.assert_outcomes(passed=1)
    assert len(read_predictions(project)) == 2
