import pytest

from pytest_modeleval.config.candidate_loader import CandidateLoader
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.registry import get_builtin_backends


@pytest.fixture
def load_candidates(tmp_path):
    def load_candidates(content, **options):
        path = tmp_path / "candidates.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = Settings(candidates=path, datasets=tmp_path, **options)
        return CandidateLoader.read(settings, get_builtin_backends(), ["calibration"]).get_selected_candidates()

    return load_candidates


def test_command_line_overrides_the_entry_which_overrides_the_defaults(load_candidates):
    text = """
    defaults: {num_ctx: 1000, samples: 5, options: {temperature: 0.5, top_k: 7}}
    candidates:
      - {tag: a, num_ctx: 2000, options: {top_k: 9}}
      - {tag: b}
    """
    a, b = load_candidates(text)
    assert (a.num_ctx, a.samples, a.options.temperature, a.options.top_k) == (2000, 5, 0.5, 9)
    assert (b.num_ctx, b.options.top_k) == (1000, 7)
    assert [candidate.num_ctx for candidate in load_candidates(text, num_ctx=4096)] == [4096, 4096]
    assert load_candidates(text, model="unlisted")[0].num_ctx == 1000


def test_endpoint_applies_only_to_candidates_of_its_backend(load_candidates):
    text = """
    defaults: {endpoint: "127.0.0.1:1"}
    candidates: [{tag: a}, {tag: b, backend: llama.cpp}]
    """
    assert [candidate.endpoint for candidate in load_candidates(text)] == ["http://127.0.0.1:1", None]
    assert [candidate.endpoint for candidate in load_candidates(text, endpoint="127.0.0.1:2/")] == [
        "http://127.0.0.1:2",
        None,
    ]
    assert [candidate.endpoint for candidate in load_candidates(text, managed=True)] == [None, None]
    assert [candidate.backend for candidate in load_candidates(text, backend="ollama")] == ["ollama", "llama.cpp"]
    assert [candidate.backend for candidate in load_candidates(text, backend="ollama", model="b")] == ["ollama"]


def test_api_key_is_removed_when_an_option_changes_the_endpoint(load_candidates):
    text = "candidates: [{tag: a, endpoint: 'http://127.0.0.1:1', api_key_env: MY_KEY}]"
    assert load_candidates(text, endpoint="http://127.0.0.1:1")[0].api_key_env == "MY_KEY"
    assert load_candidates(text, endpoint="http://127.0.0.1:2")[0].api_key_env is None


def test_api_key_applies_only_to_the_server_that_it_was_configured_for(load_candidates):
    text = "defaults: {endpoint: 'a:1', api_key_env: K}\ncandidates: [{tag: a}, {tag: b, endpoint: 'b:1'}]"
    assert [candidate.api_key_env for candidate in load_candidates(text)] == ["K", None]
    (moved,) = load_candidates("candidates: [{tag: a, api_key_env: K, cloud: false}]", backend="anthropic")
    assert (moved.api_key_env, moved.is_cloud) == (None, True)


@pytest.mark.parametrize("spelling", ["m", "M:latest", "library/m"])
def test_any_spelling_of_a_tag_finds_its_listed_settings(load_candidates, spelling):
    assert [
        candidate.num_ctx
        for candidate in load_candidates("candidates: [{tag: 'm:latest', num_ctx: 7}]", model=spelling)
    ] == [7]


def test_every_reasoning_level_is_accepted(load_candidates):
    levels = ["minimal", "low", "medium", "high", "xhigh", "max"]
    assert [candidate.think for candidate in load_candidates(f"candidates: [{{tag: a, think: {levels}}}]")] == levels


def test_list_of_think_values_gives_one_variant_each(load_candidates):
    candidates = load_candidates("candidates: [{tag: a, think: [false, True, high]}, {tag: b, think: yes}]")
    assert [(candidate.name, candidate.think) for candidate in candidates] == [
        ("a", False),
        ("a+think", True),
        ("a+think-high", "high"),
        ("b", True),
    ]


def test_case_quotes_bom_and_line_endings_do_not_change_the_candidates(load_candidates):
    clean = load_candidates("candidates:\n  - {tag: '3:30', tier: 1, languages: ['no', de], backend: ollama}")
    untidy = "\ufeffCandidates:\n\n- Tag: 3:30\n  TIER: '1'\n  languages: no, DE\n  backend: Ollama\n  notes:\n"
    assert load_candidates(untidy.replace("\n", "\r\n")) == clean
    assert (clean[0].tag, clean[0].tier, clean[0].languages) == ("3:30", "tier1", ("no", "de"))


def test_anchors_merge_and_a_source_is_relative_to_the_file(load_candidates, tmp_path):
    _, b = load_candidates("candidates:\n- &a {tag: a, source: w/a.gguf}\n- {<<: *a, tag: b}")
    assert (b.tag, b.source) == ("b", str(tmp_path / "w" / "a.gguf"))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("candidates:\n- tag: a\n  num_cxt: 5", 3, "unknown key 'num_cxt'; did you mean 'num_ctx'?"),
        ("candidate:\n- tag: a", 1, "did you mean 'candidates'?"),
        ("candidates:\n- tag: a\n  options:\n    temprature: 1", 4, "did you mean 'temperature'?"),
        ("candidates:\n- tag: a\n- family: b", 3, "'tag' is missing"),
        ("candidates:\n- tag: a\n  num_ctx: 4k", 3, "num_ctx: Input should be a valid integer"),
        (
            "candidates:\n- tag: a\n  think: maybe",
            3,
            "think: expected true, false, minimal, low, medium, high, xhigh or max",
        ),
        ("candidates:\n- tag: a\n  tag: b", 3, "'tag' is given twice"),
        ("candidates:\n- tag: a\n- tag: A", 3, "'A' appears twice"),
        ("candidates:\n- tag: a[1]", 2, "must start with a letter or digit"),
        ("candidates:\n- tag: a\n  backend: olama", 3, "did you mean 'ollama'?"),
        ("candidates:\n- tag: a\n  tasks: [calibrate]", 3, "did you mean 'calibration'?"),
        ("candidates:\n- tag: a\n  tier: skip", 3, "cannot be a marker"),
        ("candidates:\n- tag: a\n  source: hf://a/../b.gguf", 3, "expected a path, hf://owner/repo"),
        ("candidates:\n- a", 2, "expected keys and values"),
        ("candidates:\n- tag: a\n\ttier: 1", 3, "not valid YAML"),
        ("candidates:\n- tag:\xa0a", 2, "contains a no-break space"),
        ("", 1, "expected a `candidates:` list"),
        ("candidates:\n- tag: a\n  notes: café".encode("cp1252"), 3, "not UTF-8"),
    ],
)
def test_invalid_file_is_rejected_with_its_line_and_cause(load_candidates, text, line, cause):
    with pytest.raises(InputError) as error:
        load_candidates(text)
    assert f"candidates.yaml:{line}: " in str(error.value)
    assert cause in str(error.value)


@pytest.mark.parametrize("field", ["api_key_env: sk-hunter2", "endpoint: 'http://me:hunter2@127.0.0.1:1'"])
def test_api_key_in_the_file_is_rejected_and_not_printed(load_candidates, field):
    with pytest.raises(InputError, match="api_key_env") as error:
        load_candidates(f"candidates:\n- tag: a\n  {field}")
    assert "hunter2" not in str(error.value)
