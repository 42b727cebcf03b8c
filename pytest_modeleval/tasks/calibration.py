"""The `calibration` task: easy classification. A low score usually indicates a setup error, not a weak model."""

from pydantic import ValidationInfo, field_validator

from pytest_modeleval.tasks.base import Choices, Row, Text
from pytest_modeleval.tasks.classification import ClassificationTask, is_listed
from pytest_modeleval.tasks.prompt_template import PromptTemplate


class CalibrationRow(Row):
    """A text, the classes to choose from, and the correct class."""

    text: Text
    classes: Choices
    label: Text

    @field_validator("label")
    @classmethod
    def _validate_label(cls, label: str, info: ValidationInfo) -> str:
        if "classes" in info.data and not is_listed(label, info.data["classes"]):
            raise ValueError(f"{label!r} is not one of the sample's classes; use one of {info.data['classes']}")
        return label


class Calibration(ClassificationTask[CalibrationRow]):
    """Classify a text into one of the classes that its sample lists."""

    name = "calibration"
    row = CalibrationRow
    label_field = "label"
    joins = {"label": "labels"}
    system = PromptTemplate(
        "Put the text into exactly one of the listed classes. Reply with the class name alone, exactly as listed."
    )
    prompt = PromptTemplate("Text: {text}\n\nClasses:\n{classes}\n\nWhich class?")
