"""The consistency and the difficulty of the datasets that ship with the package."""

import functools
import json
import re
from collections import Counter
from statistics import fmean

import pytest
from project import ROOT

from pytest_modeleval.registry import get_builtin_tasks
from pytest_modeleval.scorers.base import ScoringContext
from pytest_modeleval.tasks.dataset import find_languages, load_samples

LANGUAGES = ["en", "de", "es", "fr", "hi", "it", "ko", "pt-BR", "ru", "zh"]
CALIBRATION, CLOSED, OPEN, ENTITIES, MEMORIES, QA = [task for modes in get_builtin_tasks().values() for task in modes]
SAMPLE_COUNTS = {CALIBRATION: 20, CLOSED: 101, OPEN: 101, ENTITIES: 50, MEMORIES: 40}
DATASETS = [*((task, language) for task in SAMPLE_COUNTS for language in LANGUAGES), (QA, "zh")]
SCRIPT_PATTERNS = {"hi": "[\u0900-\u097f]", "ko": "[\uac00-\ud7a3]", "ru": "[а-я]", "zh": "[\u4e00-\u9fff]"}
#: With this embedder, a text is similar only to itself.
CONTEXT = ScoringContext(compute_similarity=lambda rows, columns: [[float(a == b) for b in columns] for a in rows])
parametrize_languages = pytest.mark.parametrize("language", LANGUAGES)


@functools.cache
def get_samples(task, language):
    path = find_languages(ROOT / "datasets" / task.name, task.language)[language]
    return load_samples(task, path, language)


def get_rows(task, language="en"):
    return [sample.row for sample in get_samples(task, language)]


def format_correct_reply(task, row):
    label = row.model_dump()[task.label_field]
    if task.json_mode:
        return json.dumps({task.label_field: label})
    return label[-1] if task is QA else label


@parametrize_languages
def test_every_language_has_the_same_ids_and_its_own_texts(language):
    for task, expected_count in SAMPLE_COUNTS.items():
        samples, english_samples = get_samples(task, language), get_samples(task, "en")
        assert [sample.id for sample in samples] == [sample.id for sample in english_samples]
        texts = [getattr(sample.row, "text", None) or sample.row.session_summary for sample in samples]
        assert len(texts) == len(set(texts)) == expected_count
        assert all(re.search(SCRIPT_PATTERNS.get(language, "[a-z]"), text) for text in texts)
        if language != "en":
            assert {sample.hash for sample in samples}.isdisjoint(sample.hash for sample in english_samples)


@parametrize_languages
def test_each_entity_occurs_in_its_text_and_has_the_same_type_as_in_english(language):
    for row, english_row in zip(get_rows(ENTITIES, language), get_rows(ENTITIES), strict=True):
        assert [entity.name for entity in row.entities if entity.name not in row.text] == []
        assert Counter(entity.type for entity in row.entities) == Counter(
            entity.type for entity in english_row.entities
        )


@parametrize_languages
def test_each_closed_label_is_listed_or_other(language):
    assert all(row.closed_set_label in (*row.rooms, "other") for row in get_rows(CLOSED, language))


@pytest.mark.parametrize("language", LANGUAGES[1:])
def test_memories_are_labeled_in_their_own_language(language):
    for row, english_row in zip(get_rows(MEMORIES, language), get_rows(MEMORIES), strict=True):
        assert [memory.type for memory in row.memories] == [memory.type for memory in english_row.memories]
        assert set(row.memories).isdisjoint(english_row.memories)


def test_the_memories_cover_all_five_types():
    type_counts = Counter(memory.type for row in get_rows(MEMORIES) for memory in row.memories)
    assert len(type_counts) == 5
    assert min(type_counts.values()) >= 10


def test_no_room_or_list_index_dominates_the_labels():
    rows = get_rows(CLOSED)
    assert Counter(row.closed_set_label for row in rows).most_common(1) == [("other", 12)]
    index_counts = Counter(row.rooms.index(row.closed_set_label) for row in rows if row.closed_set_label != "other")
    assert max(index_counts.values()) < 20


def test_each_chinese_answer_is_in_the_truncated_context():
    rows = get_rows(QA, "zh")
    assert len(rows) == 50
    assert sum(len(row.context) > 2000 for row in rows) == 4
    assert all(row.answers[0] in QA.get_placeholder_values(row)["context"] for row in rows)


def test_every_label_scores_1():
    for task, language in DATASETS:
        rows = get_rows(task, language)
        scores = {task.score_reply(row, format_correct_reply(task, row), CONTEXT).value for row in rows}
        assert scores == {1}, (task.name, task.mode, language)


def test_a_model_that_replies_with_the_labels_scores_1_in_every_cell(project, server):
    replies = {
        task.build_messages(row)[-1]["content"]: format_correct_reply(task, row)
        for task, language in DATASETS
        for row in get_rows(task, language)[:1]
    }
    server.script = {"": lambda body: replies.get(body["messages"][-1]["content"], "ok")}
    run = project.run("--modeleval-embed-model=ollama:small:3b", "--modeleval-samples=1")
    run.outcome.assert_outcomes(passed=51)
    assert {row["accuracy"] for row in run.rows} == {"1.0"}


def test_a_constant_reply_scores_near_chance():
    replies = {
        CALIBRATION: "weather",
        CLOSED: "other",
        OPEN: "notes",
        ENTITIES: '{"entities": [{"name": "Berlin", "type": "place"}]}',
        MEMORIES: '{"memories": [{"type": "fact", "content": "Something happened."}]}',
        QA: "不知道",
    }
    chance_accuracies = {
        "calibration": fmean(1 / len(row.classes) for row in get_rows(CALIBRATION)),
        "room_classification": fmean(1 / (len(row.rooms) + 1) for row in get_rows(CLOSED)),
    }
    for task, language in DATASETS:
        accuracy = fmean(task.score_reply(row, replies[task], CONTEXT).value for row in get_rows(task, language))
        assert accuracy <= chance_accuracies.get(task.name, 0) + 0.03, (task.name, task.mode, language)
