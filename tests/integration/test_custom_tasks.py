"""Tasks that users define in task.yaml."""

import json

EXACT_TASK = 'prompt: "Q: {q}"\nscorer: exact\n'
ROWS = [{"id": "a", "q": "s1", "label": "yes"}, {"id": "b", "q": "s2", "label": "no"}]


def test_a_directory_with_a_task_yaml_and_a_csv_is_a_task(project, server):
    project.write_task(
        """
        system: 'You price {Kind}. Reply as {"total": {"net": 1}}'
        prompt: |
          Order: {order text}
        label: Sum Due
        scorer: number
        max_tokens: 77
        """,
        "May;;;\n\nID;Kind;Order Text;Sum due;Comment\n1;hats;s1, {kind};29;x\n2;caps;s2;5,5;y\n3;caps;s3;0;\n",
    )
    server.script = {"s1": "$29.00", "s2": "25.5", "s3": " "}
    run = project.run()
    assert run.get_sample_values("id") == ["1", "2", "3"]
    assert run.get_sample_values("score") == [1, 0, 0]
    assert run.get_sample_values("expected") == ["29", "5.5", "0"]
    assert [message["content"] for message in server.chats[1]["messages"]] == [
        'You price hats. Reply as {"total": {"net": 1}}',
        "Order: s1, {kind}",
    ]
    assert (run.row["task"], run.extras["scorer"], run.extras["settings"]["max_tokens"]) == ("own", "number", 77)


def test_modes_inherit_top_level_keys_and_each_language_has_a_file(project, server):
    project.write_task(
        EXACT_TASK + "language: no\nmodes:\n  plain:\n  verbose: {prompt: 'Think: {q}', scorer: contains}", ROWS
    )
    project.write_dataset("own/dataset.de.jsonl", ROWS[:1])
    server.script = {"s1": "well, yes"}
    assert [(row["mode"], row["language"], row["accuracy"]) for row in project.run().rows] == [
        ("plain", "de", "0.0"),
        ("plain", "no", "0.0"),
        ("verbose", "de", "1.0"),
        ("verbose", "no", "0.5"),
    ]
    assert [message["role"] for message in server.chats[1]["messages"]] == ["user"]
    assert len(project.collect_ids("--modeleval-tasks=own:verbose")) == 2


def test_an_empty_reply_never_passes(project, server):
    labels = dict.fromkeys(("exact", "contains", "token_f1", "chinese_f1", "similarity"), "a")
    labels |= {"number": 0, "multiple_choice": "A", "json_fields": {"a": None}, "set_f1": [], "regex": ".*"}
    for scorer, label in labels.items():
        project.write_task(f"prompt: '{{q}}'\nscorer: {scorer}", [{"q": "s1", "label": label}], name=scorer)
    server.script = {"s1": "<think>A 0 a</think>\n"}
    run = project.run("--modeleval-embed-model=ollama:small:3b")
    assert {row["task"]: row["accuracy"] for row in run.rows} == dict.fromkeys(labels, "0.0")
    assert run.get_sample_values("outcome") == ["empty"] * len(labels)


def test_max_tokens_precedence_is_candidate_then_task_then_defaults(project):
    project.write(
        "candidates.yaml",
        "defaults: {options: {max_tokens: 10}}\n"
        "candidates: [{tag: 'tiny:1b'}, {tag: 'small:3b', options: {max_tokens: 30}}]",
    )
    project.write_calibration("s1")
    project.write_task(EXACT_TASK + "max_tokens: 20", ROWS)
    assert [json.loads(row["extras_json"])["settings"]["max_tokens"] for row in project.run().rows] == [10, 20, 30, 30]


def test_a_schema_is_sent_unchanged_and_replies_are_validated_locally(project, server, backend):
    definition = """
        prompt: "{q}"
        scorer: {name: json_fields, fields: [isPaid, total]}
        schema:
          type: object
          properties: {isPaid: {enum: [yes, no]}, total: {type: number, minimum: 0}}
          additionalProperties: false
        """
    project.write_task(definition, "q,isPaid,total\n" + "".join(f"s{index},no,$29.00\n" for index in range(5)))
    correct_reply = '{"isPaid": "no", "total": 29}'
    replies = (
        correct_reply,
        f"```json\n{correct_reply}\n```",
        '{"isPaid": "no", "total": "29"}',
        f"Sure! {correct_reply}",
        '{"total": 29}',
    )
    server.script = {f"s{index}": reply for index, reply in enumerate(replies)}
    run = project.run()
    assert run.get_sample_values("score") == [1, 1, 0, 0, 0.5]
    assert run.extras["valid_json_rate"] == 0.6
    assert "1 of 5 replies put their JSON in a code fence" in run.output
    sent_schema = server.chats[1].get("format") or server.chats[1]["response_format"]["json_schema"]["schema"]
    assert sent_schema["properties"] == {"isPaid": {"enum": ["yes", "no"]}, "total": {"type": "number", "minimum": 0}}
    assert sent_schema["additionalProperties"] is False


def test_a_time_or_a_zero_padded_code_in_a_schema_is_a_string(project, server):
    rows = [{"q": text, "label": "x"} for text in ("s1", "s2", "s3")]
    project.write_task("prompt: '{q}'\nscorer: contains\nschema: {enum: [10:30, 0123, 12]}", rows)
    server.script = {"s1": '"10:30"', "s2": '"0123"', "s3": "12"}
    assert project.run().get_sample_values("outcome") == ["ok"] * 3


def test_choices_are_shown_with_their_letters(project, server):
    project.write_task(
        'prompt: "{q}\\n{choices}"\nscorer: multiple choice', """q,choices,label\ns1,"['red', 'blue']",blue"""
    )
    server.script = {"s1": "Answer: B"}
    assert (project.run().row["accuracy"], server.prompts[1]) == ("1.0", "s1\nA) red\nB) blue")


def test_a_built_in_task_with_an_overridden_prompt_uses_the_packaged_data(project, server):
    project.write("datasets/room_classification/task.yaml", "system: ''\nmodes: {closed: {prompt: '{agent}|{rooms}'}}")
    run = project.run("-k", "[closed][de]", "--modeleval-samples=1")
    assert server.chats[1]["messages"] == [{"role": "user", "content": run.get_sample_values("input")[0]}]
    assert run.get_sample_values("input")[0].startswith("Vexel|monitoring/dashboards\n")
    project.write("datasets/room_classification/mine.csv", "a,b")
    assert "holds no dataset.jsonl or dataset.csv" in project.run().output


def test_the_gate_reports_a_changed_scorer(project, server):
    project.write_task(EXACT_TASK, ROWS)
    project.record_baseline()
    project.write_task(EXACT_TASK.replace("exact", "contains"), ROWS)
    run = project.run_gate()
    assert run.status == 1
    assert "scorer: exact -> contains" in run.output


def test_the_language_code_no_is_not_read_as_false(project):
    project.write_calibration("a", language="no")
    project.write_calibration("a")
    project.write_candidates("- {tag: 'tiny:1b', tier: '1', languages: [no]}")
    assert project.collect_ids("-m", "tier1") == ["test_cell[tiny:1b][calibration][default][no]"]
