"""Call a user's function with keyword arguments, and convert its exceptions to `RunError`."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

from pytest_modeleval.core.errors import ConfigurationError, RunError
from pytest_modeleval.core.secrets import mask_environment_secrets

_MAX_MESSAGE_CHARACTERS = 500
_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class UserFunction:
    """A `function` from a hook. Messages identify it by `kind` and `name`, as in "the scorer 'shorter'"."""

    def __init__(self, kind: str, name: str, function: Callable[..., Any]) -> None:
        self._description = f"the {kind} {name!r}"
        self._function = function
        if not callable(function):
            raise self.make_error(f"must be a function, not {type(function).__name__}")
        parameters = inspect.signature(function).parameters.values()
        defaults = {parameter.name: parameter.default for parameter in parameters if parameter.kind in _KEYWORD_KINDS}
        self.required_parameters = [name for name, default in defaults.items() if default is Parameter.empty]
        self.defaults = {name: default for name, default in defaults.items() if default is not Parameter.empty}
        self._accepts_any_keyword = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)

    def __str__(self) -> str:
        return self._description

    def get_source(self) -> str | None:
        """Return the function's source code, or None if it is unavailable."""
        try:
            return inspect.getsource(self._function)
        except OSError, TypeError:
            return None

    def accepts_parameter(self, name: str) -> bool:
        """Return whether the function can be called with the keyword argument `name`."""
        return self._accepts_any_keyword or name in self.required_parameters or name in self.defaults

    def make_error(self, cause: str) -> ConfigurationError:
        """Return the error for an invalid definition. `cause` is a predicate, such as "must be a function"."""
        return ConfigurationError(f"{self} {cause}")

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Call the function with those of `arguments` that it accepts."""
        with self.translate_errors():
            return self._function(**{name: value for name, value in arguments.items() if self.accepts_parameter(name)})

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert an exception in the block to a `RunError` that names the file and line.

        The traceback is dropped, because its frames may contain an API key.
        """
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            code = getattr(self._function, "__code__", None)
            filename = getattr(code, "co_filename", None)
            location = next((frame for frame in reversed(frames) if frame.filename == filename), frames[-1])
            message = mask_environment_secrets(f"{type(error).__name__}: {error}")[:_MAX_MESSAGE_CHARACTERS]
            raise RunError(f"{self} raised {message} (at {location.filename}:{location.lineno})") from None
