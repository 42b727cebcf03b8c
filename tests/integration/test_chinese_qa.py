"""The chinese_qa task."""

import pytest
from fake_server import ScriptedResponse

ROWS = [
    {"input": "问一", "context": "甲" * 1500 + "乙" * 1500, "answers": ["10年。", "十年"]},
    {"input": "问二", "context": "北京", "answers": "北京"},
]


def test_context_is_truncated_in_the_middle_and_a_truncated_reply_is_scored(project, server):
    server.script = {"问一": "历时10年。", "问二": ScriptedResponse("北京", reason="length")}
    project.write_dataset("chinese_qa/dataset.jsonl", ROWS)
    run = project.run()
    assert (run.row["language"], run.get_sample_values("score"), run.extras["f1"]) == ("zh", [0.8, 1], 90)
    (message,) = server.chats[1]["messages"]
    assert message["content"] == (
        f"阅读以下文字并用中文简短回答：\n\n{'甲' * 1000}{'乙' * 1000}\n\n"
        "现在请基于上面的文章回答下面的问题，只告诉我答案，不要输出任何其他字词。\n\n问题：问一\n回答："
    )
    assert (server.chats[1]["options"]["num_predict"], run.extras["notes"]) == (256, [])


def test_user_dictionary_affects_no_other_task(project, server):
    rows = [
        {"input": "问一", "context": "文", "answers": "蓝莓星球"},
        {"input": "问二", "context": "文", "answers": "杭研"},
    ]
    project.write_dataset("chinese_qa/dataset.jsonl", rows)
    project.write("datasets/chinese_qa/words.txt", "\ufeff蓝莓星球 1000\r\n\r\n杭研 0\r\n")
    project.write("datasets/chinese_qa/task.yaml", "scorer: {user_dict: words.txt}")
    project.write_task("prompt: '{input}'\nlabel: answers\nscorer: chinese_f1", rows)
    server.script = {"问一": "蓝莓", "问二": "杭"}
    assert project.run().get_sample_values("score") == pytest.approx([0, 2 / 3, 2 / 3, 0])


@pytest.mark.parametrize(
    ("reply", "context", "expected_phrases"),
    [
        ("北京" + "，这个问题需要仔细想" * 9, "北京", ["Long replies explain it: 1 of 1", "Truncated contexts do not"]),
        ("上海", "甲" * 1500 + "北京" + "乙" * 1500, ["Long replies do not", "Truncated contexts explain it: 1 of 1"]),
        ("这个问题需要仔细想" * 9, "北京", ["Long replies do not explain it: 1 of 1", "Truncated contexts do not"]),
    ],
    ids=["long", "truncated", "neither"],
)
def test_low_f1_is_explained(project, server, reply, context, expected_phrases):
    project.write_dataset("chinese_qa/dataset.zh.jsonl", [{"input": "问一", "context": context, "answers": ["北京"]}])
    server.script = {"问一": reply}
    output = project.run().output
    assert [phrase in output for phrase in ("F1 is under 10", *expected_phrases)] == [True] * 3
