"""Published files: read from the task's directory if present, else downloaded once and verified by SHA-256."""

import hashlib
import shutil
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import override
from urllib.parse import urlsplit

lazy import huggingface_hub
lazy from huggingface_hub.errors import HfHubHTTPError

from pytest_modeleval.backends.http.retry import call_with_retries
from pytest_modeleval.core.errors import InputError, RunError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.system.downloads import describe_download_error, download_bytes, escapes_directory
from pytest_modeleval.system.huggingface import configure_hub, delete_cached_file
from pytest_modeleval.system.locks import lock_cache_entry
from pytest_modeleval.system.progress import Progress

_DOWNLOAD_TIMEOUT_SECONDS = 60
MAX_DOWNLOAD_BYTES = 100 << 20
MAX_UNPACKED_BYTES = 1 << 30


@dataclass(frozen=True)
class PinnedAsset:
    """A published file, identified by its URL and SHA-256."""

    #: The file's name in the task's directory.
    name: str
    url: str
    sha256: str
    #: Whether the only file with the same suffix in the task's directory is accepted, whatever its name.
    any_name: bool = False

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    def matches_file(self, path: Path) -> bool:
        """Return whether the file at `path` has the pinned SHA-256."""
        return hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256

    def find_cached_file(self) -> Path | None:
        """Return the cached copy, if it exists and has the pinned SHA-256."""
        path = get_cache_directory("data") / self.sha256
        return path if path.is_file() and self.matches_file(path) else None

    def download(self, progress: Progress) -> Path:
        """Download the file into the cache, reporting to `progress`, and return its path. It is not verified."""
        path = get_cache_directory("data") / self.sha256
        with lock_cache_entry(path):
            if not self.find_cached_file():  # a truncated file fails the hash check, so the write need not be atomic
                content = call_with_retries(
                    lambda: download_bytes(self.url, self.name, MAX_DOWNLOAD_BYTES, _DOWNLOAD_TIMEOUT_SECONDS, progress)
                )
                path.write_bytes(content)
        return path


@dataclass(frozen=True)
class HubAsset(PinnedAsset):
    """A dataset file on Hugging Face, whose client manages the user's token and the cache."""

    def _build_hub_arguments(self) -> dict[str, str]:
        _, _, owner, name, _, revision, filename = urlsplit(self.url).path.split("/")
        return {"repo_id": f"{owner}/{name}", "filename": filename, "revision": revision, "repo_type": "dataset"}

    @override
    def find_cached_file(self) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(**self._build_hub_arguments())
        return Path(path) if isinstance(path, str) and self.matches_file(Path(path)) else None

    @override
    def download(self, progress: Progress) -> Path:
        configure_hub()
        arguments = self._build_hub_arguments()
        try:
            with progress.show_step(f"downloading {self.name}"):
                path = huggingface_hub.hf_hub_download(**arguments, force_download=True)  # type: ignore[call-overload]
        except Exception as error:  # the client raises the errors of its HTTP library, which depends on its version
            cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
            if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
                hint = "accept the dataset's terms on its page, and run `hf auth login` or set HF_TOKEN"
                raise RunError(f"access was denied; {hint}") from None
            raise RunError(describe_download_error(cause, huggingface_hub.constants.ENDPOINT)) from None
        return Path(path)


class AssetStore:
    """The files of one task. `directory` holds the user's copies, and need not exist."""

    def __init__(self, directory: Path, is_offline: bool, progress: Progress) -> None:
        self.directory = directory
        self._is_offline = is_offline
        self._progress = progress

    def find_local_file(self, name: str, any_name: bool = False) -> Path | None:
        """Return the file `name` in the directory, ignoring case. `any_name` also accepts a file with its suffix."""
        path = self.directory
        for part in PurePosixPath(name).parts:
            entries = sorted(entry for entry in path.iterdir() if entry.name[0] not in ".~") if path.is_dir() else []
            matches = [entry for entry in entries if entry.name.lower() == part.lower()]
            if any_name and not matches:
                matches = [entry for entry in entries if entry.suffix.lower() == Path(part).suffix]
            if len(matches) > 1:
                raise InputError(path, None, f"holds both {matches[0].name} and {matches[1].name}; name one {part}")
            if not matches:
                return None
            path = matches[0]
        return path

    def list_missing(self, assets: Iterable[PinnedAsset]) -> list[PinnedAsset]:
        """Return the `assets` that need a download. Raise InputError if there is one and the run is offline."""
        return [asset for asset in assets if not self._find_existing_file(asset)]

    def fetch_file(self, asset: PinnedAsset) -> Path:
        """Return the path of `asset`, downloading it if it is neither in the directory nor in the cache."""
        if existing_path := self._find_existing_file(asset):
            return existing_path
        try:
            path = asset.download(self._progress)
        except RunError as error:
            raise self._make_missing_error(asset, f"it could not be downloaded: {error}") from None
        if not asset.matches_file(path):
            delete_cached_file(path)
            raise self._make_missing_error(asset, "the download is not the published file: its SHA-256 differs")
        return path

    def unpack_archive(self, asset: PinnedAsset, *prefixes: str, subdirectory: str = "") -> Path:
        """Return a cache directory whose `subdirectory` holds the members of the zip file `asset`.

        If `prefixes` are given, only the members whose names start with one are extracted.
        """
        archive = self.fetch_file(asset)
        target = get_cache_directory("data") / f"{hashlib.sha256(archive.read_bytes()).hexdigest()[:16]}-unpacked"
        with lock_cache_entry(target):
            if not target.exists():
                temporary_directory = target.with_suffix(".scratch")
                shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a run that was killed
                try:
                    _extract_members(archive, prefixes, temporary_directory / subdirectory)
                    temporary_directory.rename(target)
                finally:
                    shutil.rmtree(temporary_directory, ignore_errors=True)
        return target

    def _find_existing_file(self, asset: PinnedAsset) -> Path | None:
        if path := self.find_local_file(asset.name, asset.any_name) or asset.find_cached_file():
            return path
        if self._is_offline:
            raise self._make_missing_error(asset, "--modeleval-offline prevents downloading it")
        return None

    def _make_missing_error(self, asset: PinnedAsset, cause: str) -> InputError:
        return InputError(self.directory / asset.name, None, f"is missing, and {cause}. You can save {asset.url} there")


def _extract_members(archive: Path, prefixes: tuple[str, ...], directory: Path) -> None:
    directory.mkdir(parents=True)
    try:
        with zipfile.ZipFile(archive) as zip_file:
            for name in filter(escapes_directory, zip_file.namelist()):
                raise InputError(archive, None, f"its member {name!r} would be extracted outside the target directory")
            members = [member for member in zip_file.infolist() if member.filename.startswith(prefixes or "")]
            unpacked_bytes = sum(member.file_size for member in members)
            if unpacked_bytes > MAX_UNPACKED_BYTES:
                cause = f"unpacks to {unpacked_bytes:,} bytes, more than the limit of {MAX_UNPACKED_BYTES:,}"
                raise InputError(archive, None, cause)
            zip_file.extractall(directory, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        # zipfile raises RuntimeError for a password or an unsupported compression method.
        raise InputError(archive, None, f"is not a readable zip file: {error}") from None
