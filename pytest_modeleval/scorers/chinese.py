"""The `chinese_f1` scorer. It normalizes the text before segmenting it; LongBench segments first."""

import contextlib
import functools
import io
import logging
import string
import warnings
from collections.abc import Callable, Iterator
from typing import Any, override

from pydantic import ValidationInfo, field_validator

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.files import get_cache_directory, read_text
from pytest_modeleval.core.validation import expand_path
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext
from pytest_modeleval.scorers.normalization import compute_multiset_f1, select_best_score

# The conventional list for this metric. It omits the opening title mark; adding it would make scores incomparable.
_CHINESE_PUNCTUATION = "！？｡。＂＃＄％＆＇（）＊＋，－／：；＜＝＞＠［＼］＾＿｀｛｜｝～｟｠｢｣､、〃》「」『』【】〔〕〖〗〘〙〚〛〜〝〞〟〰〾〿–—‘’‛“”„‟…‧﹏."  # noqa: RUF001, E501
_PUNCTUATION_REMOVAL_TABLE = str.maketrans("", "", string.punctuation + _CHINESE_PUNCTUATION)
# jieba takes quadratic time on a run of unknown words, so text longer than any valid answer is segmented in chunks.
_MAX_UNCHUNKED_CHARACTERS = 10_000
_CHUNK_CHARACTERS = 500


class ChineseF1(Scorer):
    """Scores the F1 over jieba's words, or over characters if `use_jieba` is false, against the best label."""

    name = "chinese_f1"
    use_jieba: bool = True
    remove_punctuation: bool = True
    #: The lines of the dictionary file. The user gives its path, relative to `directory` in the validation context.
    user_dict: tuple[str, ...] = ()

    @field_validator("user_dict", mode="before")
    @classmethod
    def _read_dictionary(cls, path: Any, info: ValidationInfo) -> list[str]:
        if not path:
            return []
        directory = info.context["directory"]  # type: ignore[index]
        try:
            text = read_text(directory / expand_path(path), limits.DICTIONARY_FILE)
        except InputError as error:
            raise ValueError(str(error)) from None
        # The entries are lower-cased, because the text that they must match is too.
        return [" ".join(line.lower().split()) for line in text.split("\n") if line.strip()]

    def segment_words(self, text: str) -> list[str]:
        """Normalize `text` and split it into the units that the F1 counts."""
        text = "".join(text.lower().split())
        if self.remove_punctuation:
            text = text.translate(_PUNCTUATION_REMOVAL_TABLE)
        return _create_segmenter(self.user_dict)(text) if self.use_jieba else list(text)

    @override
    def score(self, reply: str, label: list[str], context: ScoringContext) -> Score:
        words = self.segment_words(reply)
        return select_best_score(compute_multiset_f1(words, self.segment_words(answer)) for answer in label)


@functools.cache
def _create_segmenter(user_dict: tuple[str, ...]) -> Callable[[str], list[str]]:
    """Return a segmentation function with its own tokenizer, so that `user_dict` never affects jieba's global one."""
    with warnings.catch_warnings(action="ignore"):  # jieba has invalid escape sequences and imports pkg_resources
        import jieba

    jieba.setLogLevel(logging.WARNING)
    tokenizer = jieba.Tokenizer()
    # By default jieba loads its cache from /tmp, where any user can create that file.
    tokenizer.tmp_dir = str(get_cache_directory("jieba"))
    split_words: set[str] = set()

    @contextlib.contextmanager
    def isolate_split_words() -> Iterator[None]:
        """Replace the global set in which jieba stores the words of frequency 0 for all tokenizers."""
        global_split_words = jieba.finalseg.Force_Split_Words
        jieba.finalseg.Force_Split_Words = split_words
        try:
            yield
        finally:
            jieba.finalseg.Force_Split_Words = global_split_words

    def segment_text(text: str) -> list[str]:
        size = _MAX_UNCHUNKED_CHARACTERS if len(text) <= _MAX_UNCHUNKED_CHARACTERS else _CHUNK_CHARACTERS
        with isolate_split_words():
            return [*tokenizer.cut(text[start : start + size]) for start in range(0, len(text), size)]

    with isolate_split_words():
        tokenizer.load_userdict(io.StringIO("\n".join(user_dict)))
    return segment_text
