"""Parse a candidate's `source`, and check that its files may be downloaded and can be read."""

from pathlib import Path

from pytest_modeleval.backends.weights.split import list_part_names
from pytest_modeleval.config.candidates import HUB_SCHEME, Candidate
from pytest_modeleval.config.permissions import require_download_permission
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.system.huggingface import find_cached_hub_file


def parse_hub_source(source: str) -> tuple[str | None, list[str]]:
    """Return the repository of `source`, or None for a local path, and the names of the GGUF parts that it names."""
    if not source.startswith(HUB_SCHEME):
        return None, []
    owner, _, remainder = source.removeprefix(HUB_SCHEME).partition("/")
    name, _, file_name = remainder.partition("/")
    return f"{owner}/{name}", list_part_names(file_name) if file_name else []


def require_hub_download(candidate: Candidate, allows_download: bool, settings: Settings) -> None:
    """Raise unless the `hf://` source of `candidate`, which is missing or corrupt, may be downloaded."""
    repo, file_names = parse_hub_source(str(candidate.source))
    is_cached = file_names and all(find_cached_hub_file(str(repo), name) for name in file_names)
    state = "corrupt in the Hugging Face cache" if is_cached else "not downloaded"
    require_download_permission(candidate, allows_download, settings, f"{candidate.source} is {state}")


def list_gguf_names(file_names: list[str]) -> list[str]:
    """Return the GGUF files among `file_names`."""
    return [name for name in file_names if name.lower().endswith(".gguf")]


def read_magic_bytes(path: Path) -> bytes:
    """Return the first 4 bytes of the source file `path`. Raise RunError if it cannot be read."""
    try:
        if path.is_fifo():  # opening it could block indefinitely
            raise RunError(f"the source {path} is a pipe, not a file")
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise RunError(f"the source {path} cannot be read: {error.strerror}") from None
