"""One valid input file of each kind, its reader, and generators of oversized and corrupted variants."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_strategies import SYNTAX_FRAGMENTS

from pytest_modeleval.config.candidate_loader import CandidateLoader
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.registry import get_builtin_backends, get_builtin_scorers
from pytest_modeleval.storage.reader import read_source
from pytest_modeleval.suites.qa_config.loader import QaConfig
from pytest_modeleval.tasks.dataset import load_samples
from pytest_modeleval.tasks.discovery import find_datasets

CANDIDATES = "candidates.yaml"
TASK = "datasets/own/task.yaml"
DATASET = "datasets/own/dataset.jsonl"
LABELS = "datasets/own/labels.csv"
SCHEMA = "datasets/own/s.json"
CONFIG = "config.toml"
DICTIONARY = "words.txt"
RESULTS = "results.csv"
VALID_CONTENT = {
    CANDIDATES: "candidates:\n- tag: a\n",
    TASK: "prompt: '{q}'\nscorer: set_f1\nschema: s.json\n",
    DATASET: '{"id": 1, "q": "a"}\n',
    LABELS: "id,label\n1,a\n",
    SCHEMA: '{"type": "array"}',
    CONFIG: "scoring.user_dict = 'words.txt'\nmodel.model_name = 'a'\n[eval]\ndataset_path = 'qa.jsonl'\n",
    DICTIONARY: "北京\n",
    RESULTS: "model_tag,task,mode,language,n_samples,accuracy,e2e_p50_ms,extras_json\n",
}
#: One level beyond the limit, and far beyond Python's recursion limit.
EXCESSIVE_DEPTHS = (limits.MAX_DEPTH + 1, 100_000)
HUGE_INTEGER = "9" * 1_000_000
MAX_EXTRA_MEMORY_BYTES = 400 << 20
TIMEOUT_SECONDS = 90


def make_settings(directory):
    return Settings(candidates=directory / CANDIDATES, datasets=directory / "datasets")


def read_candidates(directory, task_names=()):
    return CandidateLoader.read(make_settings(directory), get_builtin_backends(), task_names).get_selected_candidates()


def read_task_definitions(directory, registered_tasks=frozendict()):
    return find_datasets(make_settings(directory), registered_tasks, get_builtin_scorers()).datasets


def read_datasets(directory, registered_tasks=frozendict()):
    datasets = read_task_definitions(directory, registered_tasks)
    return [load_samples(dataset.task, dataset.path, dataset.language) for dataset in datasets]


def read_qa_config(directory):
    return QaConfig(directory / CONFIG, make_settings(directory))


def read_results(directory):
    return read_source(directory / RESULTS)


READERS = {CANDIDATES: read_candidates, CONFIG: read_qa_config, DICTIONARY: read_qa_config, RESULTS: read_results}


def read_files(directory, contents):
    """Write the valid files with `contents` replacing some of them, and read the replaced ones.

    A value of `contents` is the file's text, or a function that creates the file at a path.
    """
    for name, content in (VALID_CONTENT | contents).items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if callable(content):
            content(path)
        else:
            path.write_text(content)
    for read in {READERS.get(name, read_datasets) for name in contents}:
        read(directory)


def assert_rejected(directory, name, content, cause):
    """Assert that reading the file `name` with `content` gives a short error that names the file and `cause`."""
    with pytest.raises(InputError) as error:
        read_files(directory, {name: content})
    message = str(error.value)
    assert len(message) < 3000
    assert cause in message, message
    assert Path(name).name in message or name == SCHEMA, message  # a schema's error names the task.yaml


@contextlib.contextmanager
def limit_resources():
    """Fail the block if it hangs, takes quadratic time on a large input, or loads all of a huge file."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    max_bytes = psutil.Process().memory_info().vms + MAX_EXTRA_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, hard_limit))
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"timed out after {TIMEOUT_SECONDS} s"))
    signal.alarm(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def parametrize_files(*cases):
    """Parametrize a test over (name, content, cause) `cases`, with short ids."""
    return pytest.mark.parametrize(
        ("name", "content", "cause"), cases, ids=lambda value: value[-30:] if isinstance(value, str) else None
    )


def make_sparse_file_writer(size_bytes, make_prefix=str):
    """Return a function that writes `make_prefix()` to a path and extends the file to `size_bytes`."""

    def write_sparse_file(path):
        path.write_text(make_prefix())
        os.truncate(path, size_bytes)

    return write_sparse_file


def list_unbounded_files(*names):
    """Yield the cases in which each of `names` is a pipe, a device or a huge file."""

    def create_pipe(path):
        os.mkfifo(path)

    def link_to_device(path):
        path.symlink_to("/dev/zero")

    for name in names:
        yield name, create_pipe, "not a file"
        yield name, link_to_device, "not a file"
        yield name, make_sparse_file_writer(20 << 30), "larger than the limit"


def make_nested_text(depth, opener="[", closer="]"):
    return opener * depth + "1" + closer * depth


def make_alias_expansion_yaml(wrapper="[{}]", first_value="[a, a]"):
    """Return a mapping of 30 keys, each with nine aliases of the previous one inside `wrapper`."""
    entries = [f"k0: &k0 {first_value}"]
    for index in range(1, 30):
        aliases = ", ".join([f"*k{index - 1}"] * 9)
        entries.append(f"k{index}: &k{index} {wrapper.format(aliases)}")
    return f"{{{', '.join(entries)}}}"


_FILE_FRAGMENTS = [
    *SYNTAX_FRAGMENTS,
    *"'\r\t\0;|=#~?\ufeff",
    *("*a", "&a ", "!!int ", "!!set ", "!!binary ", "\\0", "\\U99999999", "null"),
]
_REPLACEMENTS = st.binary(max_size=3) | st.sampled_from(
    [text.encode(errors="surrogatepass") for text in _FILE_FRAGMENTS]
)


def make_corrupted_contents(text):
    """Return a strategy for `text` with up to four byte ranges replaced, and for arbitrary bytes."""

    def apply_edits(edits):
        content = bytearray(text.encode())
        for position, length, replacement in edits:
            start = position % len(content)
            content[start : start + length] = replacement
        return bytes(content)

    edit = st.tuples(st.integers(0, 999), st.integers(0, 9), _REPLACEMENTS)
    return st.lists(edit, max_size=4).map(apply_edits) | st.binary()


def assert_corruption_is_handled(path, text, read):
    """Assert that `read()` succeeds if `path` contains `text`, and raises only `InputError` if it is corrupted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    read()

    @settings(max_examples=2 * settings().max_examples)  # half are edits of `text`, and half are arbitrary bytes
    @given(content=make_corrupted_contents(text))
    def read_corrupted_file(content):
        path.write_bytes(content)
        with contextlib.suppress(InputError):
            read()

    read_corrupted_file()
