"""Read and validate the config.toml that describes one model and one Chinese QA dataset."""

import math
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt

from pytest_modeleval.config.candidate_loader import BackendDefaults, CandidateLoader
from pytest_modeleval.config.candidates import Candidate, EnvironmentVariableName, Tag
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import ConfigurationError, InputError, format_unknown_name
from pytest_modeleval.core.files import read_text
from pytest_modeleval.core.urls import is_loopback
from pytest_modeleval.core.validation import ErrorFactory, StrictModel, Url, expand_path, validate_model
from pytest_modeleval.scorers.chinese import ChineseF1
from pytest_modeleval.suites.qa_config.predictions import validate_output_path
from pytest_modeleval.tasks.chinese_qa import ChineseQa
from pytest_modeleval.tasks.dataset import load_samples
from pytest_modeleval.tasks.discovery import Dataset
from pytest_modeleval.tasks.project import Project
from pytest_modeleval.tasks.prompt_template import PromptTemplate

_BACKENDS_BY_PROVIDER = {"ollama": "ollama", "openai_compatible": "openai-compat"}
_PLACEHOLDERS = ("context", "input")
_TOKENS_PER_CHARACTER = 1.5
_KEY_PATTERN = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
# The time and memory that tomllib needs are quadratic in the length of a dotted key.
_DEEP_KEY_PATTERN = re.compile(rf"(?m)(?:^|[\[{{,])(?:[ \t]*+{_KEY_PATTERN}[ \t]*+\.){{{limits.MAX_DEPTH}}}")
_Path = Annotated[Path, BeforeValidator(expand_path)]


class _ModelTable(StrictModel):
    provider: Annotated[
        Literal["ollama", "openai_compatible"], BeforeValidator(lambda value: str(value).lower().replace("-", "_"))
    ] = "ollama"
    base_url: Url | None = None
    model_name: Tag
    max_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    api_key_env: EnvironmentVariableName | None = None


class _EvalTable(StrictModel):
    dataset_path: _Path
    output_path: _Path | None = None
    max_context_length: PositiveInt = ChineseQa.max_context_length
    prompt_template: str = ChineseQa.prompt.text


class _File(StrictModel):
    model: _ModelTable
    eval: _EvalTable
    scoring: ChineseF1 = ChineseF1()


class QaConfig:
    """The validated config.toml at `path`, for a run with `settings`."""

    def __init__(self, path: Path, settings: Settings) -> None:
        if len(settings.model) > 1:
            raise ConfigurationError(
                "--modeleval-qa-config writes one model's predictions; name one in --modeleval-model"
            )
        text = read_text(path, limits.SETTINGS_FILE)
        make_error = _create_error_factory(path, text)
        tables = _normalize_table(parse_toml(path, text), make_error)
        file = validate_model(_File, tables, make_error, directory=path.parent)
        if file.model.provider != "ollama" and not file.model.base_url:
            raise make_error(("model",), "'model.base_url' is missing")
        self._settings = settings
        self._model = file.model
        self.dataset = Dataset(_create_task(file, make_error), ChineseQa.language, path.parent / file.eval.dataset_path)
        #: The file for the predictions, if the config.toml names one.
        self.output_path = file.eval.output_path and (path.parent / file.eval.output_path).resolve()
        if self.output_path:
            input_paths = [path, self.dataset.path, settings.candidates]
            if user_dict := tables.get("scoring", {}).get("user_dict"):
                input_paths.append(path.parent / expand_path(user_dict))
            if settings.baseline:
                input_paths.append(settings.baseline)
            validate_output_path(self.output_path, input_paths, make_error)

    def load_project(self, backends: Mapping[str, BackendDefaults]) -> Project:
        """Return the project. The file's server and options also apply to a model that --modeleval-model names."""
        entry = self.get_candidate_keys()
        defaults = {key: value for key, value in entry.items() if key not in ("tag", "name")}
        loader = CandidateLoader(self._settings, backends, [entry], defaults)
        candidates = loader.get_selected_candidates()
        return Project(
            candidates=candidates,
            judge=loader.get_judge(),
            long_context_judge=None,
            datasets=[self.dataset],
            opt_in_names=[candidate.name for candidate in candidates],
            max_tokens_hint="`max_tokens`",
        )

    def get_candidate_keys(self) -> dict[str, Any]:
        """Return the `[model]` table as an entry of candidates.yaml."""
        model = self._model
        endpoint = model.base_url
        if endpoint and model.provider == "ollama":
            endpoint = endpoint.removesuffix("/v1")
        # Users leave `api_key_env` in the file when they switch to a local server that needs no key.
        needs_no_key = is_loopback(endpoint or "//localhost") and not os.environ.get(model.api_key_env or "")
        name = re.sub(r"[^A-Za-z0-9:/._+-]+|(?<=/)\.\.(?=/)", "-", model.model_name).lstrip(":/._+-")
        keys: dict[str, Any] = {
            "tag": model.model_name,
            "name": name or "model",
            "backend": _BACKENDS_BY_PROVIDER[model.provider],
            "endpoint": endpoint,
            "api_key_env": None if needs_no_key else model.api_key_env,
            "options": model.model_dump(include={"max_tokens", "temperature"}, exclude_none=True),
        }
        if model.provider == "ollama":
            keys["num_ctx"] = self._compute_num_ctx()
        return keys

    def _compute_num_ctx(self) -> int:
        """Return a context length that fits the longest prompt and its reply. The file has no key for it."""
        task = self.dataset.task
        samples = load_samples(task, self.dataset.path, self.dataset.language)
        max_prompt_characters = max(len(task.build_messages(sample.row)[-1]["content"]) for sample in samples)
        reply_tokens = self._model.max_tokens or task.fallback_max_tokens
        token_count = max_prompt_characters * _TOKENS_PER_CHARACTER + reply_tokens
        return max(int(Candidate.model_fields["num_ctx"].default), 1024 * math.ceil(token_count / 1024))


def parse_toml(path: Path, text: str) -> dict[str, Any]:
    """Parse `text`, the content of `path`. Raise `InputError` if it is invalid or nested too deeply."""
    if deep_key := _DEEP_KEY_PATTERN.search(text):
        raise InputError(path, text.count("\n", 0, deep_key.start()) + 1, limits.DEPTH_EXCEEDED_MESSAGE)
    try:
        return dict(limits.parse_with_depth_limit(tomllib.loads, text))
    except limits.LimitExceededError as error:
        raise InputError(path, None, str(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(path, error.lineno, f"not valid TOML: {error}") from None


def _normalize_table(table: dict[str, Any], make_error: ErrorFactory, *location: str) -> dict[str, Any]:
    """Return `table` with lowercase keys, and without the keys whose value is an empty string."""
    lowercased: dict[str, Any] = {}
    for key, value in table.items():
        if lowercased.setdefault(key.lower(), value) is not value:
            raise make_error((*location, key), f"{key!r} is given twice")
    return {
        key: _normalize_table(value, make_error, key) if isinstance(value, dict) else value
        for key, value in lowercased.items()
        if value != ""
    }


def _create_error_factory(path: Path, text: str) -> ErrorFactory:
    """Return a factory of errors with line numbers. It searches `text` for the key, since tomllib has no positions."""

    def make_error(location: Sequence[str | int], cause: str) -> InputError:
        offset = None
        for key in location:
            key_pattern = re.compile(rf"(?im)^[ \t\[]*{re.escape(str(key))}[ \t]*[=\]]")
            if match := key_pattern.search(text, offset or 0):
                offset = match.start()
        return InputError(path, None if offset is None else text.count("\n", 0, offset) + 1, cause)

    return make_error


def _create_task(file: _File, make_error: ErrorFactory) -> ChineseQa:
    task = ChineseQa()
    task.prompt = PromptTemplate(file.eval.prompt_template)
    task.scorer = file.scoring
    task.max_context_length = file.eval.max_context_length
    task.joins = {}  # other files in the dataset's directory are unrelated
    location = ("eval", "prompt_template")
    for name in task.prompt.placeholder_names:
        if name not in _PLACEHOLDERS:
            raise make_error(location, f"prompt_template: {format_unknown_name('placeholder', name, _PLACEHOLDERS)}")
    if "input" not in task.prompt.placeholder_names:
        raise make_error(location, "prompt_template: has no {input} placeholder for the question")
    return task
