"""Opt-ins. A model is downloaded, or a cloud service is used, only if the command line names it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import OptInRequiredError, RunError


@dataclass(frozen=True)
class Permission:
    """The opt-ins that apply to one candidate."""

    download: bool = False
    cloud: bool = False


class PermissionResolver:
    """Computes the `Permission` of a candidate from the command line.

    `cli_settings` excludes the values of the ini file. `markers` and `keywords` are the expressions of -m and -k.
    `names` are further model names, or the bracketed parts of node ids.
    """

    def __init__(self, cli_settings: Settings, markers: str, keywords: str, names: Sequence[str]) -> None:
        self._cli_settings = cli_settings
        self._markers = parse_positive_terms(markers)
        selections = [*parse_positive_terms(keywords), *map(str.lower, names)]
        self._names = self._markers | {*re.split(r"[][]", selection) for selection in selections}

    def __call__(self, candidate: Candidate) -> Permission:
        by_option = candidate.matches_name(self._cli_settings.model)
        by_marker = "cloud" in self._markers and candidate.is_cloud
        # An Ollama endpoint does not identify the service to which Ollama forwards a cloud tag.
        by_endpoint = candidate.backend != "ollama" and self._cli_settings.endpoint == (candidate.endpoint or "")
        return Permission(
            download=by_option or candidate.download_marker in self._markers,
            cloud=by_option or by_marker or by_endpoint or candidate.matches_name(self._names),
        )

    def get_judge_permission(self, candidate: Candidate) -> Permission:
        """Return the permission of the judge `candidate`. --modeleval-judge on the command line permits both."""
        return Permission(download=True, cloud=True) if self._cli_settings.judge else self(candidate)


def parse_positive_terms(expression: str) -> set[str]:
    """Return the lowercased names in the -m or -k `expression` that no `not` negates."""
    terms = set()
    negation_stack = [False]  # one entry for each open parenthesis
    has_pending_not = False
    for token in re.findall(r"[()]|[\w:+./\[\]-]+", expression):
        if token == "not":
            has_pending_not = not has_pending_not
        elif token == "(":
            negation_stack.append(negation_stack[-1] != has_pending_not)
            has_pending_not = False
        elif token == ")":
            negation_stack = negation_stack[:-1] or [False]
        elif token != "cell":  # the `not` in `not cell(...)` applies to the parentheses
            if negation_stack[-1] == has_pending_not:
                terms.add(token.lower())
            has_pending_not = False
    return terms


def require_download_permission(candidate: Candidate, requested: bool, settings: Settings, missing: str) -> None:
    """Raise unless `candidate` may be downloaded.

    `requested` is the download opt-in. `missing` states what is not installed, and starts the error message.
    """
    if not requested:
        arguments = f"--modeleval-model={candidate.name}"
        if candidate.download_marker:
            arguments += f" or -m {candidate.download_marker}"
        raise OptInRequiredError(f"{missing}. To download and measure it, run pytest with {arguments}")
    if settings.offline:
        raise RunError(f"{missing}, and --modeleval-offline rules out downloading it")
