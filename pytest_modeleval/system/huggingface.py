"""Download files into the Hugging Face cache and verify their hashes. The hub library verifies only their sizes."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

lazy import huggingface_hub
lazy from huggingface_hub import constants
lazy from huggingface_hub.utils.tqdm import tqdm

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.system.downloads import describe_download_error, escapes_directory, require_disk_space
from pytest_modeleval.system.file_digests import compute_file_digest
from pytest_modeleval.system.progress import Progress

_LISTING_TIMEOUT_SECONDS = 60
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600
_EDITABLE_SUFFIXES = (".json", ".jinja", ".txt")
_ALGORITHM_BY_DIGEST_LENGTH = frozendict({40: "sha1", 64: "sha256"})


def configure_hub() -> None:
    """Bound the hub library's timeouts, and turn off its telemetry, which goes online even for a cached file."""
    # Users set a huge value to mean "no timeout", and the library's HTTP client overflows on more than 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    os.environ["HF_XET_TELEMETRY_ENABLED"] = "0"  # the Xet downloader has its own, which older hubs leave on


def find_cached_hub_file(repo: str, name: str) -> Path | None:
    """Return the cached file `name` of `repo` without verifying it, or None if it is not cached."""
    path = huggingface_hub.try_to_load_from_cache(repo, name)
    return Path(path) if isinstance(path, str) else None


def is_corrupt(path: Path) -> bool:
    """Return whether the cached file `path` differs from its published hash.

    `path` links to a blob that is named by that hash: of the content for a large file, else of the git object.
    """
    expected_digest = path.readlink().name if path.is_symlink() else ""
    if not (algorithm := _ALGORITHM_BY_DIGEST_LENGTH.get(len(expected_digest))):
        return False
    git_header = f"blob {path.stat().st_size}\0"
    return all(compute_file_digest(path, algorithm, prefix) != expected_digest for prefix in ("", git_header))


def delete_cached_file(path: Path) -> None:
    """Delete the link `path` and its blob."""
    path.resolve().unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def download_from_hub(repo: str, select_files: Callable[[list[str]], Sequence[str]], progress: Progress) -> Path:
    """Download, in order, the files that `select_files` returns from those of `repo`. Return the snapshot directory."""
    configure_hub()
    try:
        # list_repo_files has no timeout.
        repo_files = huggingface_hub.model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS).siblings or ()
        names = select_files([file.rfilename for file in repo_files])
        for name in filter(escapes_directory, names):
            raise RunError(f"{repo} is rejected: its file {name!r} would be written outside its directory")
        _require_unedited(repo, names)
        if corrupt_names := ", ".join(_delete_corrupt_files(repo, names)):
            progress.write_line(
                f"{corrupt_names} of {repo} was corrupt in the Hugging Face cache, and is downloaded again"
            )
        directory = _download_files(repo, names, progress)
        if corrupt_names := ", ".join(_delete_corrupt_files(repo, names)):
            raise RunError(f"{corrupt_names} of {repo} arrived corrupt, and was deleted: its hash differs; run again")
    except RunError:
        raise
    except Exception as error:  # the hub raises its HTTP library's errors, and that library varies by version
        reason = describe_download_error(error, constants.ENDPOINT)
        raise RunError(f"{repo} could not be downloaded from Hugging Face: {reason}") from None
    return directory


def _download_files(repo: str, names: Sequence[str], progress: Progress) -> Path:
    """Download `names` under one progress bar, and return the snapshot directory."""
    files = [huggingface_hub.hf_hub_download(repo, name, dry_run=True) for name in names]
    size_by_name = {file.filename: file.file_size or 0 for file in files if file.will_download}
    total_bytes = sum(size_by_name.values())
    require_disk_space(Path(constants.HF_HUB_CACHE), total_bytes, repo)
    # A bar in bytes is logged immediately, which would be wrong if every file is cached.
    with progress.show_bar(f"downloading {repo}", total_bytes, in_bytes=bool(size_by_name)) as update:
        completed_bytes = 0
        for name in names:  # all of them, because a cached blob may lack its link
            path = huggingface_hub.hf_hub_download(repo, name, tqdm_class=_create_bar_class(update, completed_bytes))
            completed_bytes += size_by_name.get(name, 0)
    return Path(path).parents[names[-1].count("/")]


def _require_unedited(repo: str, names: Sequence[str]) -> None:
    """Raise instead of replacing a changed text file: other programs share the cache, and the user may edit it."""
    for name in names:
        if name.endswith(_EDITABLE_SUFFIXES) and (path := find_cached_hub_file(repo, name)) and is_corrupt(path):
            raise RunError(
                f"{path} is corrupt, or was edited. To use it as it is, name a copy of its directory instead of "
                f"{repo}; to download it again, run: hf cache rm model/{repo}"
            )


def _delete_corrupt_files(repo: str, names: Sequence[str]) -> list[str]:
    """Delete the corrupt files among `names`, and return their names.

    The links of all later files are deleted too, so that a file is never cached without those before it.
    """
    path_by_name = {name: path for name in names if (path := find_cached_hub_file(repo, name))}
    corrupt_names = [name for name, path in path_by_name.items() if is_corrupt(path)]
    affected_names = list(itertools.dropwhile(lambda name: name not in corrupt_names, path_by_name))
    for name in reversed(affected_names):
        if name in corrupt_names:
            delete_cached_file(path_by_name[name])
        else:
            path_by_name[name].unlink()
    return corrupt_names


def _create_bar_class(update: Callable[[int], None], offset_bytes: int) -> Any:
    """Return a hub progress bar class that prints nothing, and passes its count plus `offset_bytes` to `update`."""

    class ForwardingBar(tqdm):
        monitor_interval = 0  # no monitor thread

        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            update(offset_bytes + int(self.n))

    return ForwardingBar
