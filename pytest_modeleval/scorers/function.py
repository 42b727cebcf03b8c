"""Adapt a user's function to the `Scorer` interface."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, override

from pydantic import create_model

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.user_functions import UserFunction
from pytest_modeleval.core.validation import normalize_field_name
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext


class _FunctionScorer(Scorer):
    function: ClassVar[UserFunction]

    @property
    @override
    def requires_label(self) -> bool | None:
        if "label" in self.function.required_parameters:
            return True
        return None if self.function.accepts_parameter("label") else False

    @property
    @override
    def columns(self) -> Sequence[str]:
        parameters = self.function.required_parameters
        return [normalize_field_name(name) for name in parameters if name not in ("reply", "label")]

    @override
    def read_label(self, label: Any, context: ScoringContext) -> Any:
        return label

    @override
    def score(self, reply: str, label: Any, context: ScoringContext) -> Score:
        fields = {name: context.fields.get(normalize_field_name(name)) for name in self.function.required_parameters}
        options = dict(self)
        value = self.function({**fields, **options, "reply": reply, "label": label})
        number = value.item() if hasattr(value, "item") else value  # a NumPy scalar
        if not (isinstance(number, numbers.Real) and 0 <= float(number) <= 1):
            raise RunError(f"{self.function} returned {value!r:.60}; return True, False or a number from 0 to 1")
        return Score(float(number))


def create_function_scorer(name: str, function: Callable[..., Any]) -> type[Scorer]:
    """Return a scorer class called `name` that calls `function`.

    Each parameter with a default becomes an option, with the type of that default.
    """
    user_function = UserFunction("scorer", name, function)
    if "reply" not in user_function.required_parameters:
        raise user_function.make_error("must have a parameter named `reply`")
    options: dict[str, Any] = {
        option: (type(default) if isinstance(default, int | float | str) else Any, default)
        for option, default in user_function.defaults.items()
        if option != "label"
    }
    if reserved_names := options.keys() & {"name", "function", *dir(Scorer)}:
        raise user_function.make_error(f"cannot have an option named {min(reserved_names)!r}; rename that parameter")
    scorer_class: type[_FunctionScorer] = create_model(name, __base__=_FunctionScorer, **options)
    scorer_class.name = name
    scorer_class.function = user_function
    return scorer_class
