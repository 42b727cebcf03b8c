"""Read candidates.yaml, and apply its defaults and the options to each entry."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Protocol, Self

from pydantic import BeforeValidator, Field

from pytest_modeleval.config.candidates import HUB_SCHEME, Candidate, CandidateKeys, Tag, Think
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ConfigurationError, InputError, format_unknown_name
from pytest_modeleval.core.model_names import normalize_tag
from pytest_modeleval.core.validation import (
    ModelName,
    StrictModel,
    coerce_to_list,
    expand_path,
    validate_model,
    validate_model_name,
)
from pytest_modeleval.core.yaml_reader import YamlFile

_DEFAULT_BACKEND = "ollama"
_ThinkValue = Annotated[Think, BeforeValidator(lambda value: str(value).lower())]


class BackendDefaults(Protocol):
    """The attributes of a backend class that determine the server of a candidate."""

    @property
    def default_endpoint(self) -> str | None:
        """The endpoint of a candidate that sets none."""

    @property
    def starts_servers(self) -> bool:
        """Whether a candidate without an endpoint gets a managed server."""

    def is_cloud(self, endpoint: str, declared_cloud: bool | None, /) -> bool:
        """Return whether `endpoint` is a cloud service. `declared_cloud` is the candidate's `cloud` key, if set."""


class _Entry(CandidateKeys):
    """One item of `candidates`, or `defaults`, as written in the file."""

    tag: Tag | None = None
    name: ModelName | None = None
    think: Annotated[list[_ThinkValue], BeforeValidator(coerce_to_list)] = Field([False], min_length=1)


class _File(StrictModel):
    defaults: _Entry = _Entry()
    candidates: list[_Entry]


class CandidateLoader:
    """Resolves `entries` and `defaults`, which hold the keys of candidates.yaml, to candidates under `settings`."""

    def __init__(
        self,
        settings: Settings,
        backends: Mapping[str, BackendDefaults],
        entries: Sequence[Mapping[str, Any]] = (),
        defaults: Mapping[str, Any] = frozendict(),
    ) -> None:
        if settings.backend and settings.backend not in backends:
            cause = format_unknown_name("backend", settings.backend, backends)
            raise ConfigurationError(f"--modeleval-backend: {cause}")
        self._settings = settings
        self._backends = backends
        self._entries = entries
        self._defaults = defaults

    @classmethod
    def read(cls, settings: Settings, backends: Mapping[str, BackendDefaults], tasks: Collection[str]) -> Self:
        """Read and validate the file `settings.candidates`. `tasks` holds every valid `task` and `task:mode`."""
        if not settings.candidates.exists():
            if settings.model:
                return cls(settings, backends)
            raise InputError(settings.candidates, None, "not found; create it, or pass --modeleval-model=TAG")
        file = YamlFile(settings.candidates)
        entries, defaults = _parse_file(file, backends, tasks)
        loader = cls(settings, backends, entries, defaults)
        names: set[str] = set()
        for index, entry in enumerate(entries):
            try:
                candidates = loader._resolve_entries([entry])
            except ConfigurationError as error:
                raise file.make_error(("candidates", index), str(error)) from None
            for candidate in candidates:
                if candidate.name.lower() in names:
                    cause = f"{candidate.name!r} appears twice (ignoring case); give one entry a unique `name`"
                    raise file.make_error(("candidates", index), cause)
                names.add(candidate.name.lower())
        return loader

    def get_selected_candidates(self) -> list[Candidate]:
        """Return the candidates to run: those of the file in its order, then unlisted tags of --modeleval-model."""
        candidates = self._resolve_entries(self._entries)
        tags = self._settings.model
        for tag in tags:
            if tag.startswith(HUB_SCHEME):
                raise ConfigurationError(f"--modeleval-model takes a tag; give {tag} as a `source` in candidates.yaml")
            if not any(candidate.matches_name([tag]) for candidate in candidates):
                candidates += self._resolve_entries([{"tag": tag}])
        return [candidate for candidate in candidates if not tags or candidate.matches_name(tags)]

    def get_listed_candidates(self) -> list[Candidate]:
        """Return the file's candidates, ignoring the options that select models, tasks and languages."""
        return self._resolve_entries(self._entries, model=(), tasks=(), languages=())

    def get_judge(self, **setting_overrides: object) -> Candidate | None:
        """Return the candidate that --modeleval-judge names, resolved with `setting_overrides` applied.

        A listed judge that sets its own server keeps it, regardless of --modeleval-endpoint and --modeleval-backend.
        """
        name = self._settings.judge
        if not name:
            return None
        names_with_tag = []
        for entry in self._entries:
            server_overrides = {"endpoint": None, "backend": None} if entry.keys() & {"endpoint", "backend"} else {}
            for candidate in self._resolve_entries([entry], model=(), **server_overrides, **setting_overrides):
                if normalize_tag(candidate.name) == normalize_tag(name):
                    return candidate
                if candidate.matches_name([name]) or entry.get("name") == name:
                    names_with_tag.append(candidate.name)
        if names_with_tag:
            choices = " or ".join(names_with_tag)
            raise ConfigurationError(f"--modeleval-judge={name}: give the candidate's full name: {choices}")
        return self._resolve_entries([{"tag": name}], model=(), **setting_overrides)[0]

    def _resolve_entries(self, entries: Sequence[Mapping[str, Any]], **setting_overrides: object) -> list[Candidate]:
        settings = self._settings.model_copy(update=setting_overrides)
        return [*_expand_think(_merge_fields(entry, self._defaults, settings, self._backends)) for entry in entries]


def _parse_file(
    file: YamlFile, backends: Collection[str], tasks: Collection[str]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the entries and the defaults of `file`, each with only the keys that the file sets."""
    if not isinstance(file.data, dict):
        raise file.make_error((), "expected a `candidates:` list, each entry with a `tag`")

    def make_error(location: Sequence[str | int], cause: str) -> InputError:
        if "think" in location:  # pydantic would name only one member of the union
            cause = "think: expected true, false, minimal, low, medium, high, xhigh or max, or a list of them"
        return file.make_error(location, re.sub(r"^(candidates|defaults)\.", "", cause))

    def validate_entry(entry: _Entry, *location: str | int) -> dict[str, Any]:
        if entry.backend not in backends:
            raise file.make_error((*location, "backend"), format_unknown_name("backend", entry.backend, backends))
        for task in entry.tasks:
            if task not in tasks:
                raise file.make_error((*location, "tasks"), format_unknown_name("task", task, tasks))
        if location[0] == "defaults" and (entry.tag or entry.name):
            raise file.make_error(location, "`tag` and `name` belong to one candidate, not to the defaults")
        if location[0] == "candidates":
            if not entry.tag:
                raise file.make_error(location, "'tag' is missing")
            try:
                validate_model_name(entry.name or entry.tag)
            except ValueError as error:
                raise file.make_error(location, f"tag: {error}, unless the entry also has a `name`") from None
        return entry.model_dump(exclude_unset=True)

    parsed = validate_model(_File, file.data, make_error)
    entries = [validate_entry(entry, "candidates", index) for index, entry in enumerate(parsed.candidates)]
    return entries, validate_entry(parsed.defaults, "defaults")


def _remove_server_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` without the endpoint, and without `api_key_env` and `cloud: false`, which apply only to it."""
    server_keys = {"endpoint", "api_key_env"}
    if fields.get("cloud") is False:
        server_keys.add("cloud")
    return {key: value for key, value in fields.items() if key not in server_keys}


def _merge_fields(
    entry: Mapping[str, Any], defaults: Mapping[str, Any], settings: Settings, backends: Mapping[str, BackendDefaults]
) -> dict[str, Any]:
    """Return the fields of a candidate. `settings` take precedence over `entry`, and `entry` over `defaults`."""
    file_backend = defaults.get("backend", _DEFAULT_BACKEND)
    file_endpoint = defaults.get("endpoint") or backends[file_backend].default_endpoint
    default_backend = settings.backend or file_backend
    has_other_backend = entry.get("backend", default_backend) != file_backend
    has_other_endpoint = file_endpoint and entry.get("endpoint", file_endpoint) != file_endpoint
    if has_other_backend and entry.keys().isdisjoint({"backend", "endpoint"}):  # --modeleval-backend changed it
        entry = _remove_server_keys(entry)
    if has_other_backend or has_other_endpoint:
        defaults = _remove_server_keys(defaults)

    fields = {"name": entry["tag"], **defaults, "backend": default_backend, **entry}
    default_options = dict(defaults.get("options", {}))
    fields["default_max_tokens"] = default_options.pop("max_tokens", None)
    fields["options"] = default_options | entry.get("options", {})
    overrides = settings.model_dump(include={"num_ctx", "samples", "tasks", "languages"}, exclude_defaults=True)
    fields |= overrides
    fields["explicit_keys"] = {*overrides, *entry, *entry.get("options", ())}

    if settings.model and settings.backend and fields["backend"] != settings.backend:
        fields = _remove_server_keys(fields) | {"backend": settings.backend}
    backend = backends[fields["backend"]]
    fields["endpoint"] = fields.get("endpoint") or backend.default_endpoint
    if settings.endpoint and (settings.model or fields["backend"] == default_backend):
        if fields["endpoint"] not in (None, settings.endpoint):
            fields = _remove_server_keys(fields)
        fields["endpoint"] = settings.endpoint
    if settings.managed and backend.starts_servers:
        fields = _remove_server_keys(fields)
    if fields.get("endpoint"):
        fields["cloud"] = backend.is_cloud(fields["endpoint"], fields.get("cloud"))
    if (source := fields.get("source")) and not source.startswith(HUB_SCHEME):
        fields["source"] = str(settings.candidates.parent / expand_path(source))
    return fields


def _expand_think(fields: dict[str, Any]) -> Iterator[Candidate]:
    """Yield one candidate for each `think` value in `fields`. Names get a suffix if there are several values."""
    think_values = list(dict.fromkeys(fields.get("think", [False])))
    for think in think_values:
        name = fields["name"]
        if think and len(think_values) > 1:
            name += "+think" if think is True else f"+think-{think}"
        candidate_fields = fields | {"name": name, "think": think}
        yield validate_model(Candidate, candidate_fields, lambda _, cause: ConfigurationError(cause))
