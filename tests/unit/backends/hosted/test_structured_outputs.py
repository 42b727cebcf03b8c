"""Conversion of a JSON Schema to the subsets that Anthropic and OpenAI enforce."""

import pytest
from backend_models import SCHEMA

from pytest_modeleval.backends.hosted.structured_outputs import convert_to_anthropic_schema, qualifies_for_strict_mode


def test_schema_conversion_reaches_every_subschema():
    item = {"oneOf": [{"type": "string", "maxLength": 3, "format": "date"}, {"$ref": "#/$defs/a"}]}
    schema = {"type": "array", "minItems": 2, "items": item, "$defs": {"a": {"properties": {"minimum": {"const": 1}}}}}
    text = {"type": "string", "format": "date", "description": '{"maxLength": 3}'}
    assert convert_to_anthropic_schema(schema) == {
        "type": "array",
        "description": '{"minItems": 2}',
        "items": {"anyOf": [text, {"$ref": "#/$defs/a"}]},
        "$defs": {"a": {"type": "object", "properties": {"minimum": {"const": 1}}, "additionalProperties": False}},
    }


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        SCHEMA | {"additionalProperties": {"type": "string"}},
        SCHEMA | {"required": ["unlisted"]},
        SCHEMA | {"properties": {"n": True}},
        {"allOf": [SCHEMA, SCHEMA]},
    ],
)
def test_a_schema_that_needs_unlisted_keys_is_neither_converted_nor_strict(schema):
    assert (convert_to_anthropic_schema(schema), qualifies_for_strict_mode(schema)) == (None, False)
