"""Create tasks from a task.yaml, or from the same keys returned by a hook.

A definition either creates a custom task or overrides the prompts and output settings of a built-in task.
"""

import copy
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError, ModelevalError, format_unknown_name
from pytest_modeleval.core.files import read_text
from pytest_modeleval.core.user_functions import UserFunction
from pytest_modeleval.core.validation import (
    ErrorFactory,
    KeyPath,
    Language,
    StrictModel,
    expand_path,
    normalize_field_name,
    validate_model,
)
from pytest_modeleval.scorers.base import Scorer
from pytest_modeleval.scorers.function import create_function_scorer
from pytest_modeleval.tasks.base import Task
from pytest_modeleval.tasks.chinese_qa import ChineseQa
from pytest_modeleval.tasks.custom import CustomTask
from pytest_modeleval.tasks.prompt_template import PromptTemplate
lazy from pytest_modeleval.scorers.json_schema import compile_schema

_NO_LABEL_VALUES = ("none", "false")
# An object with none of these keywords is probably an example of the output, not a schema.
_SCHEMA_KEYWORDS = {"type", "properties", "enum", "anyOf", "oneOf", "$ref"}


def validate_task_name(name: str) -> str:
    """Return the task or mode `name` if it is valid in a node id and a file name; otherwise raise `ValueError`."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"{name!r} cannot name a task or a mode; use only a-z, 0-9, _ and -, with no leading _ or -")
    if len(name) > limits.MAX_NAME_CHARACTERS:
        raise ValueError(f"{name!r} is longer than the limit of {limits.MAX_NAME_CHARACTERS} characters; shorten it")
    return name


def normalize_scorer_name(name: str) -> str:
    """Return the registry key of the scorer `name`: lower case, with underscores for spaces and hyphens."""
    return normalize_field_name(name).replace("-", "_")


class _Mode(StrictModel):
    """The keys that are valid both at the top level and in a mode."""

    system: Any = None
    prompt: Any = None
    label: Any = None
    scorer: Any = None
    max_tokens: PositiveInt | None = None
    json_mode: bool | None = None
    json_schema: Any = Field(None, alias="schema")
    max_context_length: PositiveInt | None = None


class _Definition(_Mode):
    modes: dict[Annotated[str, AfterValidator(validate_task_name)], _Mode] = {}
    language: Language | None = None
    private: bool = False
    notes: str = ""


@dataclass(frozen=True)
class DefinitionSource:
    """The file or hook that a definition comes from."""

    make_error: ErrorFactory
    #: The base of the definition's relative paths.
    directory: Path
    #: The scorers that the definition can name.
    scorers: Mapping[str, type[Scorer]]


def define_task(
    name: str, data: object, source: DefinitionSource, built_in_modes: Sequence[Task[Any]] = ()
) -> list[Task[Any]]:
    """Return one task per mode of the definition `data`. A mode inherits the top-level keys that it does not set.

    If `name` is a built-in task, `built_in_modes` are its modes, and the result is modified copies of them.
    """
    _reject_top_level_scorer_options(data, source)
    definition = validate_model(_Definition, data, source.make_error)
    built_in_tasks = {task.mode: task for task in built_in_modes}
    for mode in definition.modes:
        if built_in_tasks and mode not in built_in_tasks:
            raise source.make_error(("modes", mode), format_unknown_name("mode", mode, built_in_tasks))
    tasks = []
    for mode in built_in_tasks or definition.modes or [Task.mode]:
        mode_keys = _get_explicit_keys(definition.modes.get(mode, _Mode()))
        mode_source = _make_mode_source(source, mode, mode_keys)
        keys = _get_explicit_keys(definition) | mode_keys
        if built_in_tasks:
            task = _override_built_in_task(built_in_tasks[mode], keys, mode_source)
        else:
            task = _create_custom_task(name, keys, mode_source)
        task.mode = mode
        task.language = definition.language or task.language
        task.private = definition.private
        _set_output_options(task, keys, mode_source)
        tasks.append(task)
    return tasks


def _reject_top_level_scorer_options(data: object, source: DefinitionSource) -> None:
    options = {*scorer_class.model_fields for scorer_class in source.scorers.values()}
    options -= {*_Definition.model_fields, "schema"}
    for key in data if isinstance(data, dict) else ():
        if key in options:
            cause = f"{key!r} is an option of a scorer; write scorer: {{name: ..., {key}: ...}}"
            raise source.make_error((key,), cause)


def _get_explicit_keys(mode: _Mode) -> dict[str, Any]:
    values = {field.alias or name: getattr(mode, name) for name, field in _Mode.model_fields.items()}
    return {key: value for key, value in values.items() if value is not None}


def _make_mode_source(source: DefinitionSource, mode: str, mode_keys: Collection[str]) -> DefinitionSource:
    """Return a copy of `source` that reports an error in one of `mode_keys` at its line under `modes`."""

    def make_error(key_path: KeyPath, cause: str) -> Exception:
        if key_path and key_path[0] in mode_keys:
            key_path = ("modes", mode, *key_path)
        return source.make_error(key_path, cause)

    return copy.replace(source, make_error=make_error)


def _create_custom_task(name: str, keys: Mapping[str, Any], source: DefinitionSource) -> CustomTask:
    for key, example in (("prompt", '"{question}"'), ("scorer", "exact")):
        if key not in keys:
            raise source.make_error((), f"{key!r} is missing; for example, {key}: {example}")
    if "max_context_length" in keys:
        cause = f"max_context_length applies only to the task {ChineseQa.name}; remove this key"
        raise source.make_error(("max_context_length",), cause)
    task = CustomTask()
    task.name = name
    task.scorer = _create_scorer(keys["scorer"], source)
    task.system = _parse_template(keys, "system", source)
    if callable(keys["prompt"]):
        task.prompt_function = UserFunction("prompt of", name, keys["prompt"])
    else:
        _set_prompt(task, keys, source)
    task.label_field = _resolve_label_field(task.scorer, keys, source)
    task.joins = dict.fromkeys(task.label_columns, "labels")
    for placeholder in task.placeholder_names:
        if placeholder in task.label_columns:
            cause = f"the placeholder {{{placeholder}}} is the label, and would reveal the answer; remove it"
            raise source.make_error(("prompt",), cause)
    return task


def _resolve_label_field(scorer: Scorer, keys: Mapping[str, Any], source: DefinitionSource) -> str:
    """Return the name of the label field, or "" if the task has none or `scorer` names the label's columns."""
    field = normalize_field_name(str(keys.get("label", "label")))
    is_disabled = field in _NO_LABEL_VALUES
    if scorer.label_columns or scorer.requires_label is False:
        if "label" in keys and not is_disabled:
            raise source.make_error(("label",), f"the scorer {scorer.name} would not read {field!r}; remove this key")
        return ""
    if is_disabled and scorer.requires_label:
        cause = f"the scorer {scorer.name} needs a label; set `label` to the field that contains the correct answer"
        raise source.make_error(("label",), cause)
    return "" if is_disabled else field


def _override_built_in_task(built_in_task: Task[Any], keys: Mapping[str, Any], source: DefinitionSource) -> Task[Any]:
    task = copy.copy(built_in_task)
    fixed_keys = ("label",) if isinstance(task, ChineseQa) else ("label", "scorer", "max_context_length")
    for key in fixed_keys:
        if key in keys:
            cause = f"the built-in task {task.name} does not accept {key!r}"
            raise source.make_error((key,), f"{cause}; remove this key, or rename the directory to define a new task")
    if "system" in keys:
        task.system = _parse_template(keys, "system", source)
    if "prompt" in keys:
        _set_prompt(task, keys, source)
    input_fields = [name for name in task.row.model_fields if name != task.label_field]
    for key, template in (("system", task.system), ("prompt", task.prompt)):
        for placeholder in template.placeholder_names if template else ():
            if placeholder not in input_fields:
                cause = format_unknown_name("placeholder", placeholder, input_fields)
                raise source.make_error((key,), f"{task.name}:{task.mode}: {cause}")
    if isinstance(task, ChineseQa):
        task.max_context_length = keys.get("max_context_length", task.max_context_length)
        if "scorer" in keys:  # only the scorer's options can change
            scorer_name = task.scorer.name
            restricted_source = copy.replace(source, scorers={scorer_name: type(task.scorer)})
            task.scorer = _create_scorer(keys["scorer"], restricted_source, scorer_name)  # type: ignore[assignment]
    return task


def _parse_template(keys: Mapping[str, Any], key: str, source: DefinitionSource) -> PromptTemplate | None:
    text = keys.get(key, "")
    if not isinstance(text, str):
        raise source.make_error((key,), f"{key}: expected text; put quotes around text that starts with a brace")
    return PromptTemplate(text.strip()) if text.strip() else None


def _set_prompt(task: Task[Any], keys: Mapping[str, Any], source: DefinitionSource) -> None:
    prompt = _parse_template(keys, "prompt", source)
    system_has_placeholders = task.system and task.system.placeholder_names
    if not prompt or not (prompt.placeholder_names or system_has_placeholders):
        cause = "prompt: has no placeholder, so every sample would send the same text"
        raise source.make_error(("prompt",), f"{cause}; add a field name in single braces, such as {{question}}")
    task.prompt = prompt


def _create_scorer(value: Any, source: DefinitionSource, default_name: str | None = None) -> Scorer:
    """Create a scorer from `value`: a name, a function, or a mapping of options with either one as its `name`."""

    def make_error(key_path: KeyPath, cause: str) -> Exception:
        return source.make_error(("scorer", *key_path), cause)

    options = dict(value) if isinstance(value, Mapping) else {"name": value}
    name: str | Callable[..., Any] | None = options.pop("name", default_name)
    if name is None:
        raise make_error((), "scorer: 'name' is missing; for example, {name: number, tolerance: 0.01}")
    if callable(name):
        scorer_class = create_function_scorer(getattr(name, "__name__", "function"), name)
    elif (registry_key := normalize_scorer_name(str(name))) in source.scorers:
        scorer_class = source.scorers[registry_key]
    else:
        raise make_error((), format_unknown_name("scorer", str(name), source.scorers))
    return validate_model(scorer_class, options, make_error, directory=source.directory)


def _set_output_options(task: Task[Any], keys: Mapping[str, Any], source: DefinitionSource) -> None:
    task.max_tokens = keys.get("max_tokens")
    task.json_mode = keys.get("json_mode", task.json_mode or "schema" in keys)
    if "schema" not in keys:
        return
    try:
        task.schema = _load_schema(keys["schema"], source.directory)
        task.fits_schema = compile_schema(task.schema)
    except (ValueError, TypeError, ModelevalError) as error:
        raise source.make_error(("schema",), f"schema: {error}") from None
    if not task.json_mode:
        raise source.make_error(("json_mode",), "json_mode is false, but `schema` requires JSON mode; remove one")


def _load_schema(value: Any, directory: Path) -> dict[str, Any]:
    """Return the schema that `value` gives: a mapping, JSON text, or a file path relative to `directory`."""
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")):
        path = directory / expand_path(value)
        try:
            schema = limits.parse_with_depth_limit(json.loads, read_text(path, limits.SETTINGS_FILE))
        except json.JSONDecodeError as error:
            raise InputError(path, error.lineno, f"not valid JSON: {error.msg}") from None
    else:
        text = value if isinstance(value, str) else json.dumps(value)
        schema = limits.parse_with_depth_limit(json.loads, text)
    if not (isinstance(schema, dict) and schema.keys() & _SCHEMA_KEYWORDS):
        raise ValueError("expected a JSON Schema, such as {type: object, properties: {total: {type: number}}}")
    return schema
