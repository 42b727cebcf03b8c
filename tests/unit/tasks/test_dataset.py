"""Finding, joining and validating the files of a dataset."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from project import MEMPALACE

from pytest_modeleval.core.errors import InputError
from pytest_modeleval.registry import get_builtin_tasks
from pytest_modeleval.tasks.dataset import find_languages, load_samples

CALIBRATION = get_builtin_tasks()["calibration"][0]
ROW = '{"id": "1", "text": "t", "classes": ["a", "b"], "label": "a"}\n'
UNLABELED_ROW = '{"id": "1", "text": "t", "classes": ["a", "b"]}\n'


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """One directory for all Hypothesis examples, because creating a numbered directory for each is slow."""
    return tmp_path_factory.mktemp("dataset")


def load_files(directory, files, language="en"):
    """Replace the contents of `directory` with `files`, and load them as a calibration dataset."""
    for path in directory.iterdir():
        path.unlink()
    for name, content in files.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_samples(CALIBRATION, find_languages(directory)[language], language)


def test_labels_join_by_id_from_the_most_specific_file(tmp_path):
    format_row = '{{"id": {}, "text": "t", "classes": ["own", "shared", "german"], "label": "own"}}\n'.format
    files = {
        "dataset.de.jsonl": format_row(1) + format_row(2) + format_row(3),
        "labels.jsonl": '{"id": "2", "label": "shared"}\n{"id": "1", "label": "shared"}',
        "labels.de.jsonl": '{"id": 1.0, "label": "german"}',
    }
    assert [sample.row.label for sample in load_files(tmp_path, files, "de")] == ["german", "shared", "own"]


def test_a_misnamed_labels_file_is_not_ignored(tmp_path):
    with pytest.raises(InputError, match=r"labels\.pt_BR\.jsonl: there is no dataset"):
        load_files(tmp_path, {"dataset.pt-BR.jsonl": ROW, "labels.pt_BR.jsonl": '{"id": 1, "label": "b"}'}, "pt-BR")


def test_the_hash_covers_input_and_label_and_is_the_default_id(tmp_path):
    def load_sample(text):
        return load_files(tmp_path, {"dataset.jsonl": text})[0]

    original = load_sample(ROW)
    assert load_sample(ROW.replace('"id": "1"', '"comment": "x"')).id == original.hash
    assert load_sample(ROW.replace('"t"', '"u"')).hash != original.hash
    assert load_sample(ROW.replace('"label": "a"', '"label": "b"')).hash != original.hash


@given(
    texts=st.lists(st.text(min_size=1).map(lambda text: f"<{text}>"), min_size=1, max_size=4),
    bom=st.sampled_from(["", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    convert_case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_any_text_round_trips_through_jsonl(shared_directory, texts, bom, newline, convert_case):
    rows = [{"id": index, "text": text, "classes": "a", "label": "A"} for index, text in enumerate(texts)]
    lines = [json.dumps({convert_case(key): value for key, value in row.items()}, ensure_ascii=False) for row in rows]
    samples = load_files(shared_directory, {convert_case("dataset.jsonl"): bom + newline.join(lines)})
    expected = [(str(index), unicodedata.normalize("NFC", text)) for index, text in enumerate(texts)]
    assert [(sample.id, sample.row.text) for sample in samples] == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dataset.jsonl": ROW + "\n{oops\n"}, "dataset.jsonl:3: not valid JSON"),
        ({"dataset.jsonl": ROW + ROW}, "dataset.jsonl:2: id '1' appears twice"),
        ({"dataset.jsonl": "[1]"}, "dataset.jsonl:1: expected one JSON object per line"),
        ({"dataset.jsonl": "\n"}, "dataset.jsonl: contains no samples"),
        ({"dataset.jsonl": ROW.replace('"text"', '"txt"')}, "dataset.jsonl:1: 'text' is missing"),
        ({"dataset.jsonl": ROW.replace('"text"', '"Label"')}, "dataset.jsonl:1: 'label' is given twice"),
        ({"dataset.jsonl": ROW.encode("utf-16")}, "dataset.jsonl:1: this is not UTF-8"),
        (
            {"dataset.jsonl": UNLABELED_ROW},
            "dataset.jsonl:1: 'label' is missing, and labels.jsonl has no row with id '1'",
        ),
        (
            {"dataset.jsonl": UNLABELED_ROW, "labels.jsonl": '\n{"id": "1", "label": "c"}'},
            "labels.jsonl:2: label: 'c' is not one of the sample's classes",
        ),
        ({"dataset.jsonl": ROW, "labels.jsonl": '{"label": "b"}'}, "labels.jsonl:1: 'id' is missing"),
        (
            {"dataset.jsonl": ROW, "labels.jsonl": '{"id": 1, "label": "a"}\n{"id": "1", "label": "b"}'},
            "labels.jsonl:2: id '1' appears twice",
        ),
        ({"dataset.jsonl": ROW, "dataset.en.jsonl": ROW}, "has the same language as"),
        ({"dataset.jsonl": ROW, "dataset.old copy.jsonl": ROW}, "'old copy' is not a language code"),
    ],
)
def test_an_invalid_jsonl_is_rejected_with_its_line_and_cause(tmp_path, files, message):
    with pytest.raises(InputError) as error:
        load_files(tmp_path, files)
    assert message in str(error.value)


@pytest.mark.skipif(not MEMPALACE.is_dir(), reason="MemPalace's files are not in ../shared")
def test_every_mempalace_file_loads_unmodified():
    sample_counts = {"calibration": 20, "room_classification": 101, "entity_extraction": 50, "memory_extraction": 40}
    for name, expected in sample_counts.items():
        languages = find_languages(MEMPALACE / "datasets" / name)
        for task in get_builtin_tasks()[name]:
            assert [len(load_samples(task, path, code)) for code, path in languages.items()] == [expected] * 10


TABLE_ROWS = [
    {"id": 1, "text": 'One, "two"; three\nfour', "classes": ["a", "b"], "label": "a"},
    {"id": 2, "text": "Größe", "classes": ["7", "8"], "label": 8},
]


@given(
    separator=st.sampled_from(",;\t|"),
    preamble=st.sampled_from(["", "\ufeff", "sep=;\n", "Text;;;\n\n", "Labels, 2027\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    convert_case=st.sampled_from([str.lower, str.upper, " {} ".format]),
    format_list=st.sampled_from([json.dumps, repr]),
    trailing_cells=st.sampled_from([[], ["", ""]]),
)
def test_a_spreadsheets_csv_gives_the_same_samples_as_jsonl(
    shared_directory, separator, preamble, newline, convert_case, format_list, trailing_cells
):
    table = io.StringIO()
    rows = [[format_list(value) if isinstance(value, list) else value for value in row.values()] for row in TABLE_ROWS]
    lines = [map(convert_case, TABLE_ROWS[0]), rows[0], [""] * 4, rows[1]]
    csv.writer(table, delimiter=separator, lineterminator="\n").writerows([*line, *trailing_cells] for line in lines)
    csv_samples = load_files(shared_directory, {"Dataset.CSV": (preamble + table.getvalue()).replace("\n", newline)})
    assert csv_samples == load_files(shared_directory, {"dataset.jsonl": "\n".join(map(json.dumps, TABLE_ROWS))})


CELL_TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r") | st.sampled_from(',;\t|"\n '))


@given(
    texts=st.lists(CELL_TEXTS.map("<{}>".format), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_text_round_trips_through_csv(shared_directory, texts, separator, quoting, encoding, newline):
    table = io.StringIO()
    writer = csv.writer(table, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerow(("id", "text", "classes", "label"))
    writer.writerows((index, text, json.dumps([text]), text) for index, text in enumerate(texts))
    path = shared_directory / "round_trip.csv"
    path.write_text(table.getvalue(), encoding, newline=newline)
    actual = [(sample.row.text, *sample.row.classes) for sample in load_samples(CALIBRATION, path, "en")]
    assert actual == [(unicodedata.normalize("NFC", text),) * 2 for text in texts]


CSV_HEADER = "id,text,classes,label\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dataset.csv": CSV_HEADER + '1,"a\nb",a,a\n1,t,a,a'}, "dataset.csv:4: id '1' appears twice, first on line 2"),
        ({"dataset.csv": CSV_HEADER + "1,one, two,a,a"}, "dataset.csv:2: has 5 cells, and the header has 4"),
        ({"dataset.csv": CSV_HEADER[:-1] + ",notes\n1,t,a,a,\n2,one, two,a,a,"}, "dataset.csv:3: has 6 cells"),
        ({"dataset.jsonl": ROW, "labels.csv": "id,label\n01,b"}, "labels.csv:2: no id in this file matches a sample"),
        ({"dataset.jsonl": ROW, "dataset_de.csv": CSV_HEADER}, "name it dataset.de.csv"),
        ({"dataset.csv": CSV_HEADER + "1,t,a,"}, "dataset.csv:2: label: String should have at least 1"),
        ({"dataset.csv": CSV_HEADER + "1,t,a"}, "dataset.csv:2: 'label' is missing"),
        ({"dataset.csv": CSV_HEADER + '1,"open,a,a\n2,t,a,a'}, "dataset.csv:2: is not valid CSV"),
        ({"dataset.csv": "id,text,Text,classes,label\n"}, "dataset.csv:1: must have the column text once"),
        ({"dataset.csv": "1,t,a,a"}, "has no header row that names the columns text, classes, label"),
        ({"dataset.csv": (CSV_HEADER + "1,café,a,a").encode("cp1252")}, "dataset.csv:2: this is not UTF-8"),
        ({"dataset.csv": CSV_HEADER.encode("utf-16-le")}, "dataset.csv:1: this is not UTF-8"),
        ({"dataset.csv": CSV_HEADER, "dataset.jsonl": ROW}, "has the same language as dataset.csv"),
    ],
)
def test_an_invalid_csv_is_rejected_with_its_line_and_cause(tmp_path, files, message):
    with pytest.raises(InputError) as error:
        load_files(tmp_path, files)
    assert message in str(error.value)
