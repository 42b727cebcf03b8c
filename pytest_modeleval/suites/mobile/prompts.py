"""Third-party prompts: read from a text file in the task's directory, else extracted from the published file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_modeleval.core import limits
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.files import read_text
from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset


@dataclass(frozen=True)
class PublishedPrompt:
    """A prompt that is part of the published file `source`."""

    #: The name of the text file that overrides it.
    name: str
    source: PinnedAsset
    #: Returns the prompt, given the text of `source`.
    extract: Callable[[str], str]
    #: As they appear in the prompt, delimiters included.
    placeholders: Sequence[str]
    published_hash: str

    def list_assets(self, assets: AssetStore) -> list[PinnedAsset]:
        """Return the files that `read_prompt` will request from `assets`."""
        return [] if assets.find_local_file(self.name) else [self.source]

    def read_prompt(self, assets: AssetStore) -> str:
        """Return the prompt's text from `assets`, after checking that it has all placeholders."""
        override_path = assets.find_local_file(self.name)
        path = override_path or assets.fetch_file(self.source)
        if not (override_path or self.source.matches_file(path)):
            raise InputError(path, None, f"is not the published file; to use another prompt, save it as {self.name}")
        content = read_text(path, limits.SETTINGS_FILE)
        text = (content if override_path else self.extract(content)).strip()
        for placeholder in self.placeholders:
            if placeholder not in text:
                raise InputError(path, None, f"lacks the placeholder {placeholder}")
        return text

    def fill_placeholders(self, text: str, *values: str) -> str:
        """Replace the placeholders in `text` by `values`, in one pass: a value may itself contain a placeholder."""
        replacements = dict(zip(self.placeholders, values, strict=True))
        return re.sub("|".join(map(re.escape, replacements)), lambda match: replacements[match[0]], text)

    def list_deviations(self, text: str) -> list[str]:
        """Return one deviation if `text` differs from the published prompt."""
        return [] if compute_hash(text) == self.published_hash else [f"{self.name} is not the published prompt"]
