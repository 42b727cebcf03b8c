"""Finds the parameters that a server accepts. Servers of one protocol differ, and only a rejection shows how."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_modeleval.backends.http.errors import ServerError
from pytest_modeleval.core.chat import Reply

#: The fields of a request body that carry one parameter.
#: The key `a.b` is the field `b` of the body's object `a`, so that two parameters can share that object.
type Encoding = Mapping[str, Any]
#: The encodings of each parameter, best first. The least important parameter comes first.
type ParameterEncodings = Mapping[str, Sequence[Encoding]]

_REJECTION_STATUS_CODES = (200, 400, 422)  # TGI rejects a parameter inside the stream
# OpenRouter's 404 under `require_parameters`. It does not name the parameter.
_NO_PROVIDER_MESSAGE = "No endpoints found that can handle the requested parameters"


class ValueFallback(NamedTuple):
    """Encodings to try after a parameter's own, once an error matching `error_pattern` has rejected its value."""

    error_pattern: str
    encodings: Sequence[Encoding]


class ParameterFallback:
    """Resends a rejected request with the next encoding of the rejected parameter, or without it after the last.

    `required_parameters` are never omitted. `nonstandard_parameters` are omitted together if an error names no
    parameter. A combination of parameters that the server has accepted once gets no fallback afterwards.

    It is thread-safe. Each request advances its own copy of the encoding indexes and publishes it only after a reply,
    so concurrent rejections of one encoding count once, and a request that fails for another reason changes no index.
    """

    def __init__(
        self,
        required_parameters: Collection[str],
        nonstandard_parameters: Collection[str],
        value_fallbacks: Mapping[str, ValueFallback],
    ) -> None:
        self._required_parameters = required_parameters
        self._nonstandard_parameters = nonstandard_parameters
        self._value_fallbacks = value_fallbacks
        self._lock = threading.Lock()
        #: For each parameter, the index of the encoding to send. An index past the last encoding omits the parameter.
        self._indexes: Counter[str] = Counter()
        self._parameters_with_rejected_value: set[str] = set()
        self._accepted_combinations: set[frozenset[str]] = set()

    def select_encodings(self, encodings: ParameterEncodings) -> dict[str, Encoding]:
        """Return the one of its `encodings` in which each parameter is now sent, without the omitted parameters."""
        with self._lock:
            return self._select_encodings(encodings, self._indexes)

    def send_request(self, encodings: ParameterEncodings, send: Callable[[dict[str, Any]], Reply]) -> Reply:
        """Call `send` with body fields selected from `encodings`, until it returns a reply or no fallback is left."""
        with self._lock:
            indexes = self._indexes.copy()
            selected = self._select_encodings(encodings, indexes)
        while True:
            try:
                reply = send(_merge_encodings(selected.values()))
                break
            except ServerError as error:
                if error.status not in _REJECTION_STATUS_CODES and _NO_PROVIDER_MESSAGE not in error.server_message:
                    raise
                with self._lock:
                    indexes |= self._indexes
                    is_outdated = self._select_encodings(encodings, indexes) != selected  # by a concurrent request
                    if not (is_outdated or self._apply_fallback(encodings, indexes, error)):
                        raise
                    selected = self._select_encodings(encodings, indexes)
        with self._lock:
            self._indexes |= indexes
            if reply.outcome != "too_long":
                self._accepted_combinations.add(frozenset(selected))
        return reply

    def _select_encodings(self, encodings: ParameterEncodings, indexes: Counter[str]) -> dict[str, Encoding]:
        selected = {}
        for name in encodings:
            alternatives = self._list_alternatives(encodings, name)
            if indexes[name] < len(alternatives):
                selected[name] = alternatives[indexes[name]]
        return selected

    def _list_alternatives(self, encodings: ParameterEncodings, name: str) -> Sequence[Encoding]:
        if name in self._parameters_with_rejected_value:
            return [*encodings[name], *self._value_fallbacks[name].encodings]
        return encodings[name]

    def _apply_fallback(self, encodings: ParameterEncodings, indexes: Counter[str], error: ServerError) -> bool:
        """Advance `indexes` past the encoding that `error` rejects. Return False if there is no fallback."""
        message = error.server_message
        selected = self._select_encodings(encodings, indexes)
        if frozenset(selected) in self._accepted_combinations:
            return False
        with_rejected_value = {
            name for name, fallback in self._value_fallbacks.items() if re.search(fallback.error_pattern, message)
        }
        self._parameters_with_rejected_value |= with_rejected_value
        rejected_names = [
            name
            for name, encoding in selected.items()
            if _NO_PROVIDER_MESSAGE in message
            or name in with_rejected_value
            or any(_mentions_key(message, key) for key in encoding)
        ]
        for name in rejected_names:
            if name not in self._required_parameters or indexes[name] + 1 < len(encodings[name]):
                indexes[name] += 1
                return True
        if rejected_names or error.status == 200:
            return False
        omitted_names = [
            name for name in selected if name in self._nonstandard_parameters and name not in self._required_parameters
        ]
        indexes.update({name: len(self._list_alternatives(encodings, name)) for name in omitted_names})
        return bool(omitted_names)


def _merge_encodings(encodings: Iterable[Encoding]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for encoding in encodings:
        for key, value in encoding.items():
            parent, _, field = key.partition(".")
            body[parent] = body.get(parent, {}) | {field: value} if field else value
    return body


def _mentions_key(message: str, key: str) -> bool:
    """Return whether `message` names `key`. For the key `a.b`, the whole object `a` counts too, and `a.c` does not."""
    parent = key.partition(".")[0]
    return bool(re.search(rf"\b(?:{re.escape(key)}\b|{parent}\b(?!\.\w))", message))
