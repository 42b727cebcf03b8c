"""Install a server package from conda-forge."""

from collections.abc import Awaitable, Callable
from pathlib import Path
lazy import asyncio

lazy import rattler

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.system.downloads import describe_download_error
from pytest_modeleval.system.progress import Progress

_CHANNEL = "https://conda.anaconda.org/conda-forge"
_STALL_TIMEOUT_SECONDS = 300


def install_package(package: str, version: str, uses_cuda: bool, prefix: Path, progress: Progress) -> None:
    """Install `package` at `version` into `prefix`: its CUDA build if `uses_cuda`, else its build without CUDA."""
    try:
        asyncio.run(_solve_and_install(package, version, uses_cuda, prefix, progress))
    except Exception as error:  # rattler's errors share no base class
        raise RunError(describe_download_error(error, _CHANNEL)) from None


class _DownloadReporter:
    """Sum rattler's progress reports for concurrent package downloads, and pass the total bytes to `update`."""

    def __init__(self, update: Callable[[int], None]) -> None:
        self._update = update
        self._bytes_by_download: list[int] = []

    def on_download_start(self, cache_entry: int) -> int:
        self._bytes_by_download.append(0)
        return len(self._bytes_by_download) - 1

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._bytes_by_download[download_idx] = progress
        self._update(self.get_total_bytes())

    def get_total_bytes(self) -> int:
        return sum(self._bytes_by_download)


async def _await_with_stall_timeout[T](operation: Awaitable[T], get_progress: Callable[[], int]) -> T:
    """Await `operation`, and raise RunError if `get_progress` stays constant for the stall timeout.

    rattler can limit only the total time of a request, and a CUDA build takes long on a slow connection.
    """
    task = asyncio.ensure_future(operation)
    while True:
        previous_progress = get_progress()
        await asyncio.wait([task], timeout=_STALL_TIMEOUT_SECONDS)
        if task.done():
            return task.result()
        if get_progress() == previous_progress:
            raise RunError(f"it made no progress in {_STALL_TIMEOUT_SECONDS} s")


async def _solve_and_install(package: str, version: str, uses_cuda: bool, prefix: Path, progress: Progress) -> None:
    cache_directory = get_cache_directory("servers", "packages")
    # By default, the solver prefers Ollama's CPU build, and llama.cpp's CUDA build wherever `__cuda` exists.
    specification = f"{package} =={version} cuda*" if uses_cuda else f"{package} =={version}"
    overrides = rattler.VirtualPackageOverrides.from_env()  # conda's CONDA_OVERRIDE_* variables
    virtual_packages = [detected.into_generic() for detected in rattler.VirtualPackage.detect(overrides)]
    if not uses_cuda:
        virtual_packages = [virtual for virtual in virtual_packages if virtual.name.normalized != "__cuda"]
    with progress.show_step(f"looking up {package} {version} on conda-forge"):
        solving = rattler.solve(
            [_CHANNEL],
            [specification],
            gateway=rattler.Gateway(cache_dir=cache_directory),
            virtual_packages=virtual_packages,
        )
        records = await _await_with_stall_timeout(solving, lambda: 0)
    # By default rattler reuses an unpacked package without validation, even after a crash.
    package_cache = rattler.PackageCache.new_layered([cache_directory], validation_mode=rattler.ValidationMode.full())
    size_bytes = sum(record.size or 0 for record in records)
    with progress.show_bar(f"installing {package} {version}", size_bytes, in_bytes=True) as update:
        reporter = _DownloadReporter(update)
        installing = rattler.install(
            records,
            prefix,
            package_cache=package_cache,
            show_progress=False,
            reporter=reporter,  # type: ignore[arg-type]
        )
        await _await_with_stall_timeout(installing, reporter.get_total_bytes)
