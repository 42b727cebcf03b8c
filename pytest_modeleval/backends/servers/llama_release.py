"""Install llama.cpp from a release archive that upstream publishes on GitHub."""

import hashlib
import io
import os
import platform
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

import requests
from pydantic import BaseModel, NonNegativeInt, ValidationError

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.system.downloads import describe_download_error, download_bytes
from pytest_modeleval.system.progress import Progress

_DEFAULT_API_URL = "https://api.github.com"
# To connect and to read. They are short, and nothing is retried, because conda-forge is the fallback.
_API_TIMEOUT_SECONDS = (3, 5)
_DOWNLOAD_TIMEOUT_SECONDS = (3, 20)
_START_TIMEOUT_SECONDS = 60
_LOAD_LIBRARY_SCRIPT = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
_SYSTEMS = {"Linux": "ubuntu", "Darwin": "macos"}
_PROCESSORS = {"x86_64": "x64", "aarch64": "arm64", "arm64": "arm64"}
_RENDER_DEVICE_DIRECTORY = Path("/dev/dri")


class _Asset(BaseModel):
    name: str
    size: NonNegativeInt
    browser_download_url: str
    digest: str | None = None


class _Release(BaseModel):
    assets: list[_Asset]


def get_release_platform() -> str | None:
    """Return this machine's platform as an archive's name has it, or None if there is no archive for it."""
    system, processor = _SYSTEMS.get(platform.system()), _PROCESSORS.get(platform.machine())
    if not (system and processor):
        return None
    # The Vulkan archive has the CPU code too, and uses it where there is no Vulkan driver.
    if system == "ubuntu" and any(_RENDER_DEVICE_DIRECTORY.glob("renderD*")):
        return f"{system}-vulkan-{processor}"
    return f"{system}-{processor}"


def install_release(tag: str, release_platform: str, prefix: Path, progress: Progress) -> None:
    """Download and verify the archive of `tag` for `release_platform`, and unpack its programs into `prefix`/bin."""
    asset = _find_asset(tag, f"llama-{tag}-bin-{release_platform}.tar.gz")
    content = download_bytes(asset.browser_download_url, asset.name, asset.size, _DOWNLOAD_TIMEOUT_SECONDS, progress)
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != asset.digest:
        raise RunError(f"the SHA-256 of {asset.name} differs from the digest in GitHub's release API")
    try:
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            archive.extractall(prefix, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise RunError(f"{asset.name} cannot be unpacked: {error}") from None
    program_directory = prefix / f"llama-{tag}"
    _require_working_server(program_directory)
    program_directory.rename(prefix / "bin")


def _find_asset(tag: str, name: str) -> _Asset:
    api_url = os.environ.get("MODELEVAL_GITHUB_API_URL") or _DEFAULT_API_URL
    url = f"{api_url.rstrip('/')}/repos/ggml-org/llama.cpp/releases/tags/{tag}"
    try:
        response = requests.get(url, timeout=_API_TIMEOUT_SECONDS)
    except (requests.RequestException, ValueError) as error:  # ValueError: an invalid proxy URL
        raise RunError(f"GitHub's release API is unreachable: {describe_download_error(error, url)}") from None
    if not response.ok:
        raise RunError(f"GitHub's release API answered {response.status_code}")
    try:
        assets = _Release.model_validate_json(response.content).assets
    except ValidationError:
        raise RunError("GitHub's release API sent no list of assets") from None
    for asset in assets:
        if asset.name == name and asset.digest:
            return asset
    raise RunError(f"GitHub's release API lists no {name} with a digest")


def _require_working_server(program_directory: Path) -> None:
    """Start llama-server once. The archive needs system libraries, such as libgomp and OpenSSL, that may be absent."""
    _run_check("llama-server", [program_directory / "llama-server", "--version"])
    # llama-server starts even if none of its libraries for the CPU variants loads, and does not report that reliably.
    if library := min(program_directory.glob("libggml-cpu-*"), default=None):
        _run_check("CPU library", [sys.executable, "-I", "-c", _LOAD_LIBRARY_SCRIPT, library])


def _run_check(subject: str, command: Sequence[str | Path]) -> None:
    """Raise RunError, which names `subject`, unless `command` succeeds."""
    try:
        process = subprocess.run(
            command, capture_output=True, check=False, errors="replace", timeout=_START_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"its {subject} does not start: {error}") from None
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise RunError(f"its {subject} failed with status {process.returncode}: {last_line}")
