"""Check with if-verifiable whether a reply follows IFBench's instructions."""

import importlib
import random
import sys
from typing import Any

# Lazy, so that `initialize` can prepare these imports.
lazy import nltk
lazy from if_verifiable import IFBenchSample, evaluate_output_for_sample
lazy from if_verifiable.ifbench.instructions_registry import INSTRUCTION_DICT

type Instructions = list[tuple[str, dict[str, Any]]]


def initialize() -> None:
    """Import the checkers without network access, and verify that NLTK's data is readable."""
    # Libraries that the checkers never use take most of the import time. NLTK works without these two:
    sys.modules.update(dict.fromkeys(("scipy", "sklearn")))  # type: ignore[arg-type]
    # if-verifiable needs `datasets` only to download its samples.
    sys.set_lazy_imports_filter(lambda importer, name, fromlist: name == "datasets")
    sys.set_lazy_imports("all")
    nltk.download = lambda *_, **__: False  # the checkers call it when they are imported
    # They read only the first tag, which depends on the first three words. Tagging the rest dominates the run time.
    tag_words = nltk.pos_tag
    nltk.pos_tag = lambda words: tag_words(words[:3])
    importlib.import_module("if_verifiable.ifbench.instructions_registry")
    try:
        nltk.pos_tag(nltk.word_tokenize(" ".join(nltk.corpus.stopwords.words("english"))))
    except LookupError:
        raise RuntimeError("NLTK cannot read its data; see NLTK_DATA and ~/nltk_data") from None


def find_unknown_instruction(samples: list[Instructions]) -> tuple[int, str] | None:
    """Return the index in `samples` and the id of the first unknown instruction, which the checker would skip."""
    for index, instructions in enumerate(samples):
        for name, arguments in instructions:
            try:
                INSTRUCTION_DICT[name](name).build_description(**arguments)
            except Exception:
                return index, name
    return None


def check_instructions(prompt: str, instructions: Instructions, reply: str) -> list[bool]:
    """Return whether `reply` to `prompt` follows each of `instructions`, in loose mode."""
    random.seed(0)  # a checker chooses a random value for each missing argument
    names, arguments = map(list, zip(*instructions, strict=True))
    results, _ = evaluate_output_for_sample("ifbench", IFBenchSample("", prompt, names, arguments), reply)
    return [result.loose_pass for result in results] or [False] * len(names)
