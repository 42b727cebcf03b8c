"""The `entity_extraction` task: named entities, scored by the F1 over (name, type) pairs."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any, override

from pydantic import BeforeValidator, SerializerFunctionWrapHandler, model_serializer

from pytest_modeleval.core.results import Attempt
from pytest_modeleval.core.validation import LowercaseString, coerce_to_list
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext
from pytest_modeleval.scorers.normalization import fold_text
from pytest_modeleval.scorers.structured import compute_set_f1
from pytest_modeleval.tasks.base import NestedRow, Row, Text, compute_mean_detail, compute_mean_score
from pytest_modeleval.tasks.extraction import (
    ExtractionTask,
    build_prompt,
    format_items,
    format_type_definitions,
    make_type_validator,
    parse_items,
)
from pytest_modeleval.tasks.prompt_template import PromptTemplate

TYPES = {
    "person": "a named human being",
    "project": "a named piece of work, product or programme",
    "place": "a named geographic location or building",
    "organization": "a named company, institution or team",
}


class Entity(NestedRow):
    """A labeled entity."""

    name: Text
    type: Annotated[LowercaseString, make_type_validator(list(TYPES))]
    #: Other accepted names, such as the dictionary form of a name that is inflected in the text.
    aliases: Annotated[list[Text], BeforeValidator(coerce_to_list)] = []

    @model_serializer(mode="wrap")
    def _omit_empty_aliases(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit empty `aliases` from the sample hash, which released baselines store without that key."""
        return {key: value for key, value in dump(self).items() if value}


class EntityRow(Row):
    """A text and the entities in it."""

    text: Text
    entities: Annotated[list[Entity], BeforeValidator(coerce_to_list)]


class _EntityF1(Scorer):
    name = "entity_f1"

    @override
    def score(self, reply: str, label: list[Entity], context: ScoringContext) -> Score:
        expected: set[Hashable] = {(fold_text(entity.name), entity.type) for entity in label}
        keys_by_alias = {
            (fold_text(alias), entity.type): (fold_text(entity.name), entity.type)
            for entity in label
            for alias in entity.aliases
        }
        predicted: set[Hashable] = set()
        for index, item in enumerate(parse_items(reply, "entities", "name")):
            name = fold_text(item.text)
            key = name, item.type
            if key in expected:
                predicted.add(key)
            elif name:
                predicted.add(keys_by_alias.get(key, key))
            else:  # each item without a name is a separate false positive, not a duplicate
                predicted.add(index)
        return compute_set_f1(predicted, expected)


class EntityExtraction(ExtractionTask[EntityRow]):
    """List the named entities of a text, with their types."""

    name = "entity_extraction"
    row = EntityRow
    label_field = "entities"
    joins = {"entities": "labels"}
    scorer = _EntityF1()
    system = PromptTemplate(
        f"List every named entity in the text. Types:\n{format_type_definitions(TYPES)}\n"
        "Copy each name as the text writes it, without a title or a leading article. "
        "List each entity once, under its fullest name. Leave out dates and anything that has no name.\n"
        'Reply with JSON alone, in this form: {"entities": [{"name": "...", "type": "..."}]}'
    )
    prompt = build_prompt("entities", TYPES)

    @override
    def format_expected(self, row: EntityRow) -> str:
        return format_items((entity.name, entity.type) for entity in row.entities)

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {
            "mean_f1": compute_mean_score(attempts),
            "mean_precision": compute_mean_detail(attempts, "precision"),
            "mean_recall": compute_mean_detail(attempts, "recall"),
            **super().summarize(attempts),
        }
