"""Find a server program on PATH, or else install the fastest available pinned build into the cache."""

import contextlib
import functools
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_modeleval.backends.servers.conda import install_package
from pytest_modeleval.backends.servers.llama_release import get_release_platform, install_release
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.system import gpu
from pytest_modeleval.system.locks import lock_cache_entry
from pytest_modeleval.system.progress import Progress

# Pinned, since another server version gives other replies. Both sources of llama.cpp build the same commit.
_PACKAGES = {"ollama": ("ollama", "0.24.0"), "llama-server": ("llama.cpp", "9222")}
_COMPLETION_MARKER = ".complete"
_LOG_LINE_COUNT = 2
#: How long a build that failed to install is skipped, so that a blocked network does not delay every run.
_RETRY_INTERVAL_SECONDS = 24 * 3600


@dataclass(frozen=True)
class _Build:
    """One installable build of a package. Each has its own prefix, because their libraries clash."""

    name: str
    origin: str
    prefix: Path
    install: Callable[[Path, Progress], None]

    @property
    def is_installed(self) -> bool:
        return (self.prefix / _COMPLETION_MARKER).exists()

    @property
    def failure_path(self) -> Path:
        """The file that holds the cause of the last failed installation."""
        return get_cache_directory("failed-installs") / self.prefix.name

    @property
    def has_failed_recently(self) -> bool:
        with contextlib.suppress(OSError):
            return time.time() - self.failure_path.stat().st_mtime < _RETRY_INTERVAL_SECONDS
        return False


def _list_builds(program: str, allows_cuda: bool) -> list[_Build]:
    """Return the builds of `program` that run on this machine, fastest first."""
    package, version = _PACKAGES[program]
    name, prefix = f"{package} {version}", get_cache_directory("servers") / f"{package}-{version}"
    builds = []
    if allows_cuda and gpu.get_driver_version():  # upstream publishes no Linux CUDA archive of this llama.cpp version
        install = functools.partial(install_package, package, version, True)
        builds.append(_Build(f"{name} for CUDA", "conda-forge", Path(f"{prefix}-cuda"), install))
    if package == "llama.cpp" and (platform := get_release_platform()):
        install = functools.partial(install_release, f"b{version}", platform)
        builds.append(_Build(f"{name} for {platform}", "GitHub", Path(f"{prefix}-{platform}"), install))
    return [*builds, _Build(name, "conda-forge", prefix, functools.partial(install_package, package, version, False))]


def _list_usable_builds(program: str, settings: Settings, allows_cuda: bool) -> list[_Build]:
    """Return the builds to try, in order. There is at least one."""
    *preferred, fallback = builds = _list_builds(program, allows_cuda)
    if not settings.offline:
        return [*(build for build in preferred if build.is_installed or not build.has_failed_recently), fallback]
    if installed := [build for build in builds if build.is_installed]:
        return installed
    raise RunError(f"{fallback.name} is not installed in the cache; run once without --modeleval-offline")


def is_conda_build(program_path: str) -> bool:
    """Return whether `program_path` was installed into the cache from conda-forge."""
    prefix = Path(program_path).parent.parent
    return prefix.parent == get_cache_directory("servers") and (prefix / "conda-meta").is_dir()


def list_missing_build(program: str, settings: Settings, *, allows_cuda: bool = True) -> Iterator[str]:
    """Yield the build that `install_program` would download, if any."""
    build = _list_usable_builds(program, settings, allows_cuda)[0]
    if not build.is_installed:
        yield f"{build.name}, from {build.origin}"


def list_missing_programs(programs: Iterable[str], settings: Settings, *, allows_cuda: bool = True) -> Iterator[str]:
    """Yield the builds that `find_program` would download for `programs`."""
    for program in programs:
        if not shutil.which(program):
            with _add_path_hint(program):
                yield from list_missing_build(program, settings, allows_cuda=allows_cuda)


def find_program(program: str, settings: Settings, progress: Progress, *, allows_cuda: bool = True) -> str:
    """Return the path of `program` on PATH, or else that of its pinned build."""
    with _add_path_hint(program):
        return shutil.which(program) or install_program(program, settings, progress, allows_cuda=allows_cuda)


def run_llama_tool(tool: str, arguments: Sequence[str | Path], settings: Settings, progress: Progress) -> None:
    """Run `tool` of the pinned llama.cpp with `arguments`. Another version could write a file with another digest."""
    path = Path(install_program("llama-server", settings, progress, allows_cuda=False)).with_name(tool)
    try:
        process = subprocess.run([path, *arguments], capture_output=True, check=False, errors="replace")
    except OSError as error:
        raise RunError(f"{path} could not be started: {error.strerror}") from None
    if process.returncode:
        log_tail = " ".join(process.stderr.strip().splitlines()[-_LOG_LINE_COUNT:])
        raise RunError(f"{tool} exited with status {process.returncode}: {log_tail}")


@contextlib.contextmanager
def _add_path_hint(program: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        hint = f"{program} is not on PATH; to use your own build, add it there or pass --modeleval-endpoint"
        raise RunError(f"{error}\n{hint}") from None


def install_program(program: str, settings: Settings, progress: Progress, *, allows_cuda: bool = True) -> str:
    """Return the path of the pinned `program`, ignoring PATH, and install it if necessary.

    Without `allows_cuda`, no CUDA build is used: it is a download of several GB, which an import does not need.
    """
    *preferred, fallback = _list_usable_builds(program, settings, allows_cuda)
    for build in preferred:
        try:
            return _ensure_installed(build, program, progress)
        except RunError as error:
            progress.write_line(f"{error}; using a slower build")
            with contextlib.suppress(OSError):
                build.failure_path.write_text(f"{error}\n")
    return _ensure_installed(fallback, program, progress)


def _ensure_installed(build: _Build, program: str, progress: Progress) -> str:
    """Install `build` unless it is complete, and return the path of its `program`."""
    with lock_cache_entry(build.prefix):
        if not build.is_installed:
            shutil.rmtree(build.prefix, ignore_errors=True)  # left by a run that was killed
            try:
                build.install(build.prefix, progress)
            except RunError as error:
                shutil.rmtree(build.prefix, ignore_errors=True)
                raise RunError(f"{build.name} could not be installed from {build.origin}: {error}") from None
            (build.prefix / _COMPLETION_MARKER).touch()
    return str(build.prefix / "bin" / program)
