"""Download a file over HTTP, check disk space and file names, and describe download errors."""

import re
import shutil
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import requests
from requests.utils import get_environ_proxies, select_proxy

from pytest_modeleval.core.errors import RunError, TransientError
from pytest_modeleval.system.progress import Progress

_CHUNK_BYTES = 1 << 16


def require_disk_space(directory: Path, size_bytes: int, subject: str) -> None:
    """Raise a RunError that names `subject` unless `directory`, which need not exist yet, has `size_bytes` free."""
    existing_directory = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    if size_bytes > free_bytes:
        raise RunError(
            f"{subject} needs {size_bytes / 1e9:.1f} GB in {directory}, which has {free_bytes / 1e9:.1f} GB free"
        )


def download_bytes(
    url: str, name: str, max_bytes: int, timeout: float | tuple[float, float], progress: Progress
) -> bytes:
    """Return the body of `url`, shown as `name`. `timeout` is in seconds, for the connection and for each read."""
    content = bytearray()
    try:
        with requests.get(url, stream=True, timeout=timeout) as response:
            if not response.ok:
                error_type = TransientError if response.status_code >= 500 else RunError
                raise error_type(describe_download_error(RunError(f"the server answered {response.status_code}"), url))
            size_bytes = int(response.headers.get("Content-Length", 0))
            with progress.show_bar(f"downloading {name}", size_bytes, in_bytes=True) as update:
                for chunk in response.iter_content(_CHUNK_BYTES):
                    content += chunk
                    update(len(content))
                    if len(content) > max_bytes:
                        raise RunError(f"it exceeds {max_bytes} bytes")
    except (requests.RequestException, ValueError) as error:  # ValueError: an invalid proxy URL
        raise TransientError(describe_download_error(error, url)) from None
    return bytes(content)


def escapes_directory(name: str) -> bool:
    """Return whether the file `name` could resolve outside its directory, by POSIX or Windows path rules."""
    path = PureWindowsPath(name)
    return ".." in path.parts or any(PureWindowsPath(part).anchor for part in path.parts)


def describe_download_error(error: BaseException, url: str) -> str:
    """Return the cause of `error` in a download from `url`, and the proxy's address if one applies.

    The proxy's credentials are masked, because a library's message can quote any part of the proxy URL.
    """
    message = " ".join(str(error).split()) or type(error).__name__
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.strerror:
            message = cause.strerror
        cause = cause.__cause__ or cause.__context__
    if not (proxy := select_proxy(url, get_environ_proxies(url))):
        return message
    credentials, _, address = proxy.split("://", 1)[-1].rpartition("@")
    for token in re.findall(r"\w+", f"{credentials} {unquote(credentials)}"):
        message = re.sub(rf"\b{token}\b", "***", message)
    return f"{message} (the environment sets the proxy {address.rstrip('/')})"
