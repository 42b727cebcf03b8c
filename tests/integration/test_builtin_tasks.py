"""The scores and metrics of each built-in task in a complete run, against values computed by hand."""

import json

import pytest
from fake_server import ScriptedResponse

EMBEDDER_OPTION = "--modeleval-embed-model=ollama:small:3b"


def get_extras(run, *names):
    return [run.extras[name] for name in names]


def make_entities(*pairs):
    return [{"name": name, "type": type_name} for name, type_name in pairs]


def make_memories(*pairs):
    return [{"content": content, "type": type_name} for content, type_name in pairs]


def test_calibration_keeps_every_unusable_reply_in_the_denominator(project, server, backend):
    context_errors = {
        "ollama": "the input length exceeds the context length",
        "llama.cpp": {"message": "request exceeds the available context size", "type": "exceed_context_size_error"},
    }
    server.script = {
        "s-plain": "yes",
        "s-punctuated": ' "Yes".\n',
        "s-thought": "<think>no, no</think>\nyes",
        "s-wrong": "no",
        "s-verbose": "yes, I think",
        "s-empty": " \n",
        "s-only-thought": "<think>yes",
        "s-truncated": ScriptedResponse("yes", reason="length"),
        "s-dots": "...",
        "s-long": ScriptedResponse(status=400, error=context_errors[backend]),
    }
    project.write_calibration(*server.script)
    run = project.run()
    assert run.get_sample_values("score") == [1, 1, 1, 0, 0, 0, 0, 0, 0, 0]
    assert run.get_sample_values("outcome") == [
        *["ok"] * 5,
        "empty",
        "empty",
        "out_of_tokens",
        "unparsable",
        "too_long",
    ]
    assert [run.row[name] for name in ("n_samples", "accuracy", "n_unusable", "status")] == ["10", "0.3", "5", "ok"]
    assert (float(run.row["accuracy_low"]), float(run.row["accuracy_high"])) == pytest.approx(
        (0.1078, 0.6032), abs=1e-4
    )
    assert get_extras(run, "correct", "total") == [3, 10]
    assert len(server.chats) == 11  # the warm-up, and no retry


def write_room_dataset(project, label_field, labels):
    rows = [{"id": text, "agent": "Ada", "session_summary": text} for text in labels]
    project.write_dataset("room_classification/dataset.jsonl", rows)
    project.write_dataset(
        "room_classification/labels.jsonl", [{"id": text, label_field: label} for text, label in labels.items()]
    )
    project.write_dataset(
        "room_classification/room_lists.jsonl", [{"id": text, "rooms": ["a/b-c", "d"]} for text in labels]
    )


def test_closed_rooms_score_exact_matches(project, server):
    write_room_dataset(project, "closed_set_label", {"s1": "a/b-c", "s2": "other", "s3": "d", "s4": "a/b-c", "s5": "d"})
    server.script = {"s1": "`A/B-c`", "s2": "Other.", "s3": "a/b-c", "s4": "b-c", "s5": ""}
    run = project.run("-k", "[closed]")
    assert run.get_sample_values("score") == [1, 1, 0, 0, 0]
    assert get_extras(run, "correct", "total", "in_room_list_rate") == [2, 5, 0.6]
    assert "a/b-c\nd" in server.prompts[1]


def test_open_rooms_score_embedding_similarity(project, server):
    write_room_dataset(project, "preferred_open_label", dict.fromkeys(("s1", "s2", "s3", "s4", "s5"), "goal"))
    server.script = {"s1": "Goal.", "s2": "near", "s3": "far", "s4": "opposite", "s5": ""}
    server.vectors = {"goal": [2, 0, 0, 0], "near": [4, 3, 0, 0], "far": [3, 4, 0, 0], "opposite": [-1, 0, 0, 0]}
    run = project.run("-k", "[open]", EMBEDDER_OPTION)
    assert run.get_sample_values("score") == [1, 0.8, 0.6, 0, 0]
    assert run.row["accuracy"] == "0.48"
    assert get_extras(run, "exact_match_count", "high_similarity_count", "low_similarity_count") == [1, 2, 2]
    assert get_extras(run, "mean_similarity", "embedder") == [pytest.approx(0.48), "ollama:small:3b"]
    assert "a/b-c" not in server.prompts[1]
    paths = [path for path, _ in server.requests]
    assert "/api/chat" not in paths[paths.index("/api/embed") :]
    assert server.loaded == set()


def test_entities_score_the_f1_of_names_and_types(project, server, backend):
    label = make_entities(("Ada O\u2019Byrne", "person"), ("Zürich", "place"))
    replies = {
        "s1": make_entities(("ada  O'BYRNE", "Person"), ("Zu\u0308rich", "place"), ("Zürich", "place")),  # F1 1
        "s2": make_entities(("Ada O'Byrne", "person")),  # P 1, R 1/2, F1 2/3
        "s3": [*make_entities(("Ada O'Byrne", "person"), ("Zürich", "project")), "Zürich", "Oslo"],  # 1/4, 1/2, 1/3
        "s4": [],
    }
    server.script = {text: json.dumps({"entities": items}) for text, items in replies.items()}
    server.script |= {
        "s5": '{"entities": [',
        "s6": '{"people": []}',
        "s7": ScriptedResponse(server.script["s1"], reason="length"),
    }
    server.script["s8"] = '{"note": "</think>", "entities": []}'  # F1 1: there are none
    rows = [{"id": text, "text": text, "entities": [] if text == "s8" else label} for text in server.script]
    project.write_dataset("entity_extraction/dataset.jsonl", rows)
    run = project.run()
    assert run.get_sample_values("score") == pytest.approx([1, 2 / 3, 1 / 3, 0, 0, 0, 0, 1])
    assert (run.row["accuracy"], run.row["n_unusable"]) == ("0.375", "3")
    names = "mean_f1", "mean_precision", "mean_recall", "valid_json_rate"
    assert get_extras(run, *names) == pytest.approx([3 / 8, 3.25 / 8, 3 / 8, 5 / 8])
    if backend == "ollama":
        assert server.chats[1]["format"] == "json"
    else:
        assert server.chats[1]["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_an_entity_alias_matches_and_counts_once(project, server):
    label = [{"Name": "Лиссабоне", "type": "place", "aliases": "Лиссабон"}, {"name": "Пётр", "type": "person"}]
    project.write_dataset("entity_extraction/dataset.jsonl", [{"text": "s1", "entities": label}])
    names = {"Лиссабон": "place", "лиссабоне": "place", "Петр": "person"}
    server.script = {
        "s1": json.dumps({"entities": [{"name": name, "type": type_name} for name, type_name in names.items()]})
    }
    assert project.run().row["accuracy"] == "1.0"


def test_memories_score_the_coverage_of_the_labels(project, server):
    server.vectors = {"A": [1, 0, 0, 0], "B": [0, 1, 0, 0], "both": [4, 3, 0, 0], "weak": [1, 0, 2, 0]}
    replies = {
        # "both" is more similar to A (0.8) than to B (0.6), but only matching it with B covers both labels.
        "s1": make_memories(("both", "fact"), ("A", "fact")),
        "s2": make_memories(("A", "fact"), ("A", "fact"), ("weak", "fact"), ("", "fact")),
        "s3": [],
    }
    server.script = {text: json.dumps({"memories": items}) for text, items in replies.items()} | {"s4": "no JSON"}
    label = make_memories(("A", "fact"), ("B", "opinion"))
    project.write_dataset(
        "memory_extraction/dataset.jsonl", [{"id": text, "text": text, "memories": label} for text in server.script]
    )
    run = project.run(EMBEDDER_OPTION)
    assert run.get_sample_values("score") == [1, 0.5, 0, 0]
    names = "mean_coverage", "mean_hallucination_rate", "mean_type_accuracy", "valid_json_rate"
    assert get_extras(run, *names) == [1.5 / 4, (0 + 0.75 + 0) / 3, (0.5 + 1) / 2, 3 / 4]


def test_a_failing_embedder_is_an_error_and_the_replies_are_stored(project, server):
    write_room_dataset(project, "preferred_open_label", {"s1": "goal"})
    server.vectors = {"goal": [0, 0, 0, 0]}
    run = project.run("-k", "[open]", EMBEDDER_OPTION)
    assert (run.row["status"], run.row["accuracy"]) == ("error", "")
    assert (run.get_sample_values("reply"), run.get_sample_values("score")) == (["ok"], [None])
