"""Text normalization, tokenization and F1, which define when the scorers treat two texts as equal."""

from collections import Counter
from collections.abc import Hashable, Iterable

import regex

from pytest_modeleval.core.formatting import normalize_unicode
from pytest_modeleval.scorers.base import Score

# Space and . , ; : ' " ` followed by their equivalents in other scripts.
_SURROUNDING_PUNCTUATION = (
    " .,;:'\"`\u3002\uff0e\uff0c\u3001\uff1b\uff1a\u201c\u201d\u201e\u2018\u2019\xab\xbb\u300c\u300d\u0964"
)
# Scripts that have no spaces between words or, like Korean, none before a particle.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
#: Matches a letter or digit of a script that separates words with spaces.
WORD_CHARACTER = rf"[^\W_{_UNSPACED_SCRIPTS}]"
_TOKEN = regex.compile(
    rf"(?:(?<!{WORD_CHARACTER})-?\.?)?\d+(?:[.,:/]\d+)*"  # a number, a time or a date
    rf"|{WORD_CHARACTER}+(?:_{WORD_CHARACTER}+)*"  # a word
    r"|[零一二两三四五六七八九十百千万亿]+"  # a Chinese numeral
    r"|\S\p{M}*"  # any other character, with its combining marks
)
_DECIMAL = regex.compile(r"(-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+))(?:\.(\d\d?))?")


def normalize_label(label: str, *, keep_case: bool = False) -> str:
    """Collapse whitespace in `label`, strip surrounding punctuation, and lower-case it unless `keep_case` is set.

    A leading decimal point, as in .5, is preserved.
    """
    label = normalize_unicode(" ".join(label.split()))
    stripped = label.strip(_SURROUNDING_PUNCTUATION)
    if stripped[:1].isdigit() and f".{stripped}" in label and f"..{stripped}" not in label:
        stripped = f".{stripped}"
    return stripped if keep_case else stripped.lower()


def normalize_nonempty(text: str) -> str:
    """Like `normalize_label`, but keep `text` if it is only punctuation, so that different marks stay unequal."""
    return normalize_label(text) or text


def fold_text(text: str) -> str:
    """Return a key for `text` that ignores case, whitespace, Unicode form, apostrophe style and Russian yo's dots."""
    folded = normalize_unicode("".join(text.split())).casefold()
    return folded.replace("\u2019", "'").replace("\u0451", "\u0435")


def tokenize_text(text: str) -> list[str]:
    """Split `text` into words, numbers and punctuation marks, and scripts without spaces into characters.

    Numbers are normalized: 1,200.00 becomes 1200.
    """
    text = normalize_unicode(text, "NFKC").casefold()
    text = text.replace("\u2019", "'").replace("\u2212", "-").replace("**", "")
    return list(map(_normalize_number, _TOKEN.findall(text)))


def _normalize_number(token: str) -> str:
    match = _DECIMAL.fullmatch(token)
    if not match:
        return token
    integer_part = match[1].replace(",", "")
    decimals = (match[2] or "").rstrip("0")
    return f"{integer_part}.{decimals}" if decimals else integer_part


def compute_multiset_f1(predicted: Iterable[Hashable], expected: Iterable[Hashable]) -> Score:
    """Return the F1 of `predicted` against `expected`, with precision and recall. It is 0 if no item is shared."""
    predicted_counts, expected_counts = Counter(predicted), Counter(expected)
    shared_count = (predicted_counts & expected_counts).total()
    if not shared_count:
        return Score(0.0, {"precision": 0.0, "recall": 0.0})
    details = {"precision": shared_count / predicted_counts.total(), "recall": shared_count / expected_counts.total()}
    return Score(2 * shared_count / (predicted_counts.total() + expected_counts.total()), details)


def select_best_score(scores: Iterable[Score]) -> Score:
    """Return the first of `scores` with the highest value."""
    return max(scores, key=lambda score: score.value)
