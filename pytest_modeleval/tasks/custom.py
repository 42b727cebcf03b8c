"""The task class for tasks that users define in task.yaml or through a hook."""

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, override

from pytest_modeleval.core.errors import FieldError, RunError
from pytest_modeleval.core.formatting import convert_to_text
from pytest_modeleval.core.results import Attempt
from pytest_modeleval.core.user_functions import UserFunction
from pytest_modeleval.core.validation import normalize_field_name
from pytest_modeleval.scorers.base import Messages, Score, ScoringContext
from pytest_modeleval.scorers.structured import JsonFields
from pytest_modeleval.scorers.text import Exact
from pytest_modeleval.tasks.base import Row, Task, count_correct
from pytest_modeleval.tasks.prompt_template import PromptTemplate


class CustomRow(Row):
    """The fields that a task's prompts and scorer read. Other fields are omitted, so they do not affect the hash."""

    #: The text of each placeholder.
    slots: dict[str, str]
    #: Unconverted values, for the scorer and the user's functions.
    fields: dict[str, Any]
    label: Any


class CustomTask(Task[CustomRow]):
    """A user-defined task. `define_task` sets its attributes."""

    row = CustomRow
    scorer_varies = True
    #: Empty if the task has no label, or if the scorer names the label's columns.
    label_field = ""
    #: If set, it replaces the `prompt` template.
    prompt_function: UserFunction | None = None

    @property
    def label_columns(self) -> Sequence[str]:
        """The fields that form the label."""
        return [self.label_field] if self.label_field else self.scorer.label_columns

    @property
    def placeholder_names(self) -> list[str]:
        """The fields that the system and user templates insert."""
        return [*template.placeholder_names for template in self._templates]

    @property
    def _templates(self) -> list[PromptTemplate]:
        user_template = None if self.prompt_function else self.prompt
        return [template for template in (self.system, user_template) if template]

    @property
    def _raw_field_names(self) -> list[str]:
        """The fields that the prompt function and the scorer receive without conversion to text."""
        parameters = self.prompt_function.required_parameters if self.prompt_function else ()
        return [*map(normalize_field_name, parameters), *self.scorer.columns]

    @property
    @override
    def columns(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.placeholder_names, *self._raw_field_names, *self.label_columns]))

    @override
    def get_missing_field_hint(self, field_name: str) -> str:
        if field_name == self.label_field:
            hint = ". Set the task's `label` to the field that contains the correct answer"
            if self.scorer.requires_label is None:
                hint += ", or write `label: none`"
            if isinstance(self.scorer, JsonFields):
                hint += ", or list several fields in the scorer's `fields`"
            return hint
        if field_name in self.placeholder_names:
            return f". If {{{field_name}}} in the prompt is literal text, write {{{{{field_name}}}}}"
        return ""

    @override
    def find_unfilled_placeholder(self, field_names: Collection[str]) -> str | None:
        for name in field_names:
            if name not in self.columns and any(name in template.literal_names for template in self._templates):
                return (
                    f"the prompt would contain the literal text {{{name}}}, not this field's value; "
                    "write a placeholder as single braces around a name of letters, digits and spaces"
                )
        return None

    @override
    def read_row(self, context: ScoringContext) -> CustomRow:
        inputs = {name: context.fields[name] for name in self.placeholder_names}
        input_texts = {name: convert_to_text(value) for name, value in inputs.items()}
        if inputs and not self.prompt_function and not any(input_texts.values()):
            cause = "is empty, so the prompt has no input; add a value or delete the row"
            raise FieldError(self.placeholder_names[0], f"{', '.join(inputs)}: {cause}")
        try:
            scorer_texts = self.scorer.render_placeholders(inputs)
        except ValueError as error:
            raise FieldError(self.placeholder_names[0], str(error)) from None
        row = CustomRow(
            slots=input_texts | scorer_texts,
            fields={name: context.fields[name] for name in (*self._raw_field_names, *scorer_texts)},
            label=self._read_label(context),
        )
        if self.prompt_function:  # unlike a template it can fail, so call it before any model loads
            try:
                self.build_messages(row)
            except RunError as error:
                raise FieldError("", str(error)) from None
        return row

    def _read_label(self, context: ScoringContext) -> Any:
        values = {name: context.fields[name] for name in self.label_columns}
        if not values:
            return None
        try:
            if all(value is None or not str(value).strip() for value in values.values()):
                raise ValueError("is empty, so the sample has no label; add one or delete the row")
            label = self.scorer.read_label(values.get(self.label_field, values), context)
            if self._requests_json_object and isinstance(self.scorer, Exact) and not label[0].startswith("{"):
                raise ValueError(f"{label[0]!r} cannot equal the JSON object of a reply; use the scorer json_fields")
        except ValueError as error:
            raise FieldError(self.label_columns[0], f"{', '.join(values)}: {error}") from None
        return label

    @property
    def _requests_json_object(self) -> bool:
        return self.json_mode and (not self.schema or self.schema.get("type") == "object")

    @override
    def get_placeholder_values(self, row: CustomRow) -> Mapping[str, str]:
        return row.slots

    @override
    def build_messages(self, row: CustomRow) -> Messages:
        function = self.prompt_function
        if not function:
            return super().build_messages(row)
        prompt = function({name: row.fields[normalize_field_name(name)] for name in function.required_parameters})
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
            raise RunError(f"{function} must return a string, or a list of dicts with a string `role` and `content`")
        *system_messages, _ = self._build_chat(row.slots, "")
        return [*system_messages, *messages]

    @override
    def get_label(self, row: CustomRow) -> Any:
        return row.label

    @override
    def format_expected(self, row: CustomRow) -> str | None:
        label = row.label[0] if isinstance(row.label, list) and len(row.label) == 1 else row.label
        return label if label is None or isinstance(label, str) else json.dumps(label, ensure_ascii=False)

    @override
    def score_reply(self, row: CustomRow, reply: str, context: ScoringContext) -> Score:
        return super().score_reply(row, reply, copy.replace(context, fields=row.fields))

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return count_correct(attempts) | super().summarize(attempts)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
