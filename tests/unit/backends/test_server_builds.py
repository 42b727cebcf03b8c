"""Which build of a server is installed, against a fake GitHub and a fake conda channel on loopback."""

import io
import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from fake_files import RELEASE_API_PATH, build_channel, build_release, build_tar, serve_files

from pytest_modeleval.backends.servers import conda, install, llama_release
from pytest_modeleval.backends.servers.llama_server import build_device_flags, list_gpus
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.system.progress import Progress

ONLINE = Settings(candidates="unused", datasets="unused")
OFFLINE = ONLINE.model_copy(update={"offline": True})
PLATFORMS = ["ubuntu-x64", "ubuntu-arm64", "ubuntu-vulkan-x64", "macos-arm64", "macos-x64"]


def build_script(output):
    return f"#!/bin/sh\necho {output}\n".encode()


def build_archive(server_script, **libraries):
    files = {"llama-server": server_script} | {f"libggml-cpu-{name}.so": code for name, code in libraries.items()}
    return build_tar({f"llama-b9222/{name}": content for name, content in files.items()}, "gz")


def build_conda_package(name, version, program, build, **index):
    return {"name": name, "version": version, "build": build, **index}, {f"bin/{program}": build_script(build)}


# As on conda-forge: Ollama's CUDA build has a lower priority than its CPU build, and llama.cpp's a higher one.
CONDA_PACKAGES = [
    build_conda_package("ollama", "0.24.0", "ollama", "cpu_0"),
    build_conda_package("llama.cpp", "9222", "llama-server", "cpu_mkl_0"),
    build_conda_package("ollama", "0.24.0", "ollama", "cuda_129", track_features="ollama-p-0"),
    build_conda_package("llama.cpp", "9222", "llama-server", "cuda129_200", build_number=200, depends=["__cuda"]),
]


@pytest.fixture(autouse=True)
def origin(monkeypatch, tmp_path):
    """A Linux x86-64 machine with no GPU and no server on PATH, which reaches both sources."""
    monkeypatch.setattr(install.shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr(llama_release, "_RENDER_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "")
    set_platform(monkeypatch, "Linux", "x86_64")
    with serve_files() as origin:
        archives = {platform: build_archive(build_script(platform)) for platform in PLATFORMS}
        origin.files = build_release(origin.url, archives) | build_channel(CONDA_PACKAGES)
        monkeypatch.setenv("MODELEVAL_GITHUB_API_URL", origin.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(conda, "_CHANNEL", f"{origin.url}/channel")
        yield origin


def set_platform(monkeypatch, system, machine):
    monkeypatch.setattr(llama_release, "platform", SimpleNamespace(system=lambda: system, machine=lambda: machine))


def add_nvidia_driver(monkeypatch):
    monkeypatch.setattr("pytest_modeleval.system.gpu.get_driver_version", lambda: "580.1")
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "13.0")


def find_build(program="llama-server", settings=ONLINE, **options):
    """Return the name of the build that is used for `program`, and the progress output."""
    output = io.StringIO()
    path = install.find_program(program, settings, Progress(output), **options)
    return subprocess.run([path], capture_output=True, text=True, check=True).stdout.strip(), output.getvalue()


def list_downloads(program="llama-server"):
    return list(install.list_missing_programs([program], ONLINE))


@pytest.mark.parametrize(
    ("system", "machine", "has_gpu", "expected"),
    [
        ("Linux", "x86_64", False, "ubuntu-x64"),
        ("Linux", "aarch64", False, "ubuntu-arm64"),
        ("Linux", "x86_64", True, "ubuntu-vulkan-x64"),
        ("Darwin", "arm64", False, "macos-arm64"),
        ("Darwin", "x86_64", False, "macos-x64"),
        ("Linux", "ppc64le", False, "cpu_mkl_0"),
    ],
)
def test_the_build_matches_the_platform_and_is_downloaded_once(
    origin, monkeypatch, tmp_path, system, machine, has_gpu, expected
):
    set_platform(monkeypatch, system, machine)
    if has_gpu:
        (tmp_path / "renderD128").touch()
    assert (len(list_downloads()), origin.requests) == (1, [])
    assert find_build()[0] == expected
    origin.requests.clear()
    assert [find_build()[0], find_build(settings=OFFLINE)[0]] == [expected, expected]
    assert (list_downloads(), origin.requests) == ([], [])


def replace_archive(content):
    return lambda origin: origin.files.update(build_release(origin.url, {"ubuntu-x64": content}))


def remove_digests(origin):
    assets = [asset | {"digest": None} for asset in json.loads(origin.files[RELEASE_API_PATH])["assets"]]
    origin.files[RELEASE_API_PATH] = json.dumps({"assets": assets}).encode()


RELEASE_FAILURES = {
    "answered 404": lambda origin: origin.files.pop(RELEASE_API_PATH),
    "is unreachable": lambda origin: origin.faults.update({"b9222": "silent"}),
    "sent no list of assets": lambda origin: origin.files.update({RELEASE_API_PATH: b"<html>Sign in</html>"}),
    "lists no llama-b9222-bin-ubuntu-x64.tar.gz with a digest": remove_digests,
    "differs from the digest": lambda origin: origin.faults.update({".tar.gz": "wrong"}),
    "IncompleteRead": lambda origin: origin.faults.update({".tar.gz": "cut"}),
    "cannot be unpacked": replace_archive(b"no archive"),
    "outside the destination": replace_archive(build_tar({"../../escaped": b"x"}, "gz")),
    "does not start": replace_archive(build_archive(b"\x7fELF for another processor")),
    "status 127: no libssl": replace_archive(build_archive(b"#!/bin/sh\necho no libssl >&2\nexit 127")),
    "CPU library failed": replace_archive(build_archive(build_script("release"), haswell=b"not loadable")),
}


@pytest.mark.parametrize("cause", RELEASE_FAILURES)
def test_an_unusable_release_falls_back_to_conda_without_a_retry(origin, monkeypatch, tmp_path, cause):
    if cause == "is unreachable":
        monkeypatch.setattr(llama_release, "_API_TIMEOUT_SECONDS", 0.05)
    RELEASE_FAILURES[cause](origin)
    build, output = find_build()
    assert build == "cpu_mkl_0"
    assert cause in output
    assert origin.requests.count(("GET", RELEASE_API_PATH)) == 1
    assert not (get_cache_directory("servers") / "llama.cpp-9222-ubuntu-x64").exists()
    assert list(tmp_path.rglob("escaped")) == []


def test_a_failed_release_is_retried_only_after_a_day(origin):
    listing = origin.files.pop(RELEASE_API_PATH)
    conda_path = install.find_program("llama-server", ONLINE, Progress(io.StringIO()))
    origin.files[RELEASE_API_PATH] = listing
    origin.requests.clear()
    assert (find_build(), list_downloads(), origin.requests) == (("cpu_mkl_0", ""), [], [])

    os.utime(get_cache_directory("failed-installs") / "llama.cpp-9222-ubuntu-x64", (0, 0))
    assert (find_build(settings=OFFLINE)[0], origin.requests) == ("cpu_mkl_0", [])
    assert list_downloads() == ["llama.cpp 9222 for ubuntu-x64, from GitHub"]
    release_path = install.find_program("llama-server", ONLINE, Progress(io.StringIO()))
    assert find_build()[0] == "ubuntu-x64"
    assert [install.is_conda_build(conda_path), install.is_conda_build(release_path)] == [True, False]


def test_nothing_is_installed_offline(origin):
    with pytest.raises(RunError, match=r"(?s)without --modeleval-offline.*llama-server is not on PATH"):
        find_build(settings=OFFLINE)
    assert origin.requests == []


@pytest.mark.parametrize(
    ("program", "cpu_build", "cuda_build"),
    [("ollama", "cpu_0", "cuda_129"), ("llama-server", "cpu_mkl_0", "cuda129_200")],
)
def test_an_nvidia_driver_gets_the_cuda_build_except_for_an_import(origin, monkeypatch, program, cpu_build, cuda_build):
    del origin.files[RELEASE_API_PATH]
    add_nvidia_driver(monkeypatch)
    assert find_build(program, allows_cuda=False)[0] == cpu_build
    assert "for CUDA, from conda-forge" in list_downloads(program)[0]
    assert find_build(program)[0] == cuda_build  # although the CPU build is already installed


def test_a_cuda_build_that_cannot_be_installed_is_reported_and_the_cpu_build_runs(origin, monkeypatch):
    add_nvidia_driver(monkeypatch)
    origin.files |= build_channel(CONDA_PACKAGES[:2])
    build, output = find_build("ollama")
    assert build == "cpu_0"
    assert "ollama 0.24.0 for CUDA could not be installed" in output


DEVICE_LISTING_SCRIPT = """#!/bin/sh
echo 'Available devices:'
echo '  BLAS: MKL (0 MiB, 0 MiB free)'
echo '  CUDA0: NVIDIA H100 (81559 MiB, 80000 MiB free)'
case "$CUDA_VISIBLE_DEVICES" in ""|*,*) echo '  CUDA1: NVIDIA H100 (81559 MiB, 80000 MiB free)';; esac
echo '  Vulkan0: NVIDIA H100 (81559 MiB, 80000 MiB free)'
echo '  Vulkan1: NVIDIA H100 (81559 MiB, 80000 MiB free)'
"""


@pytest.mark.parametrize(
    ("pinned_gpu", "visible_devices", "expected"),
    [("GPU-b", "0,1", ["--device", "CUDA0"]), (None, "1,2", ["--device", "CUDA0,CUDA1"]), (None, None, [])],
)
def test_a_restricted_server_cannot_reach_other_gpus_through_vulkan(
    tmp_path, monkeypatch, pinned_gpu, visible_devices, expected
):
    program = tmp_path / "llama-server"
    program.write_text(DEVICE_LISTING_SCRIPT)
    program.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert build_device_flags(list_gpus(str(program), pinned_gpu), pinned_gpu) == expected
