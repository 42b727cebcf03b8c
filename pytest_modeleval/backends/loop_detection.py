"""Detects a loop in a JSON reply while it is streamed."""

_MIN_REPEAT_COUNT = 6
_MIN_LOOP_CHARACTERS = 400  # of all repeats together
_MAX_PERIOD_CHARACTERS = 400
_CHECK_INTERVAL_CHARACTERS = 32


class LoopDetector:
    """Checks whether the end of one reply is periodic."""

    def __init__(self) -> None:
        self._first_character = ""  # that is not whitespace
        self._tail = ""
        self._characters_until_check = _MIN_LOOP_CHARACTERS

    def detect_loop(self, chunk: str) -> bool:
        """Append `chunk` to the reply, and return whether the reply ends in a loop.

        Only a reply that starts with `{` is checked: a model can recover from a loop in unparsed reasoning text.
        """
        self._first_character = self._first_character or chunk.lstrip()[:1]
        tail = self._tail = (self._tail + chunk)[-_MIN_REPEAT_COUNT * _MAX_PERIOD_CHARACTERS :]
        self._characters_until_check -= len(chunk)
        if self._characters_until_check > 0 or self._first_character != "{":
            return False
        self._characters_until_check = _CHECK_INTERVAL_CHARACTERS
        for period in range(1, len(tail) // _MIN_REPEAT_COUNT + 1):
            loop_length = max(_MIN_REPEAT_COUNT * period, _MIN_LOOP_CHARACTERS)
            if tail.endswith(tail[-loop_length:-period]):
                return True
        return False
