"""Finding, downloading and unpacking published files."""

import zipfile

import pytest
from mobile_set import MATH_FILE, SILENT_PROGRESS, serve_asset

from pytest_modeleval.core.errors import InputError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.bfcl import WHEEL, find_file


@pytest.fixture
def file_server(monkeypatch):
    with serve_asset(monkeypatch) as server:
        yield server


def test_a_truncated_download_is_retried_and_a_corrupt_copy_is_replaced(file_server, tmp_path):
    file_server.responses[:0] = [(200, MATH_FILE[:9], len(MATH_FILE)), (503, b"", 0)]
    assets = AssetStore(tmp_path / "none", False, SILENT_PROGRESS)
    assets.fetch_file(file_server.asset).write_bytes(b"damaged")
    assert (assets.fetch_file(file_server.asset).read_bytes(), len(file_server.requests)) == (MATH_FILE, 4)


@pytest.mark.parametrize(
    ("response", "cause"), [((200, b"other", 5), "SHA-256 differs"), ((404, b"", 0), "answered 404")]
)
def test_a_bad_download_is_never_used(file_server, tmp_path, response, cause):
    file_server.responses = [response]
    with pytest.raises(InputError, match=f"{cause}. You can save {file_server.url}"):
        AssetStore(tmp_path / "none", False, SILENT_PROGRESS).fetch_file(file_server.asset)
    assert file_server.asset.find_cached_file() is None


def test_a_local_file_is_found_by_name_or_as_the_only_one_with_its_suffix(file_server, tmp_path):
    assets = AssetStore(tmp_path, True, SILENT_PROGRESS)
    (tmp_path / "test (1).JSONL").touch()
    assert assets.fetch_file(file_server.asset).name == "test (1).JSONL"
    assert not assets.find_local_file(file_server.asset.name)
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(InputError, match="holds both"):
        assets.fetch_file(file_server.asset)
    (tmp_path / "Test.jsonl").touch()
    assert assets.fetch_file(file_server.asset).name == "Test.jsonl"


def test_bfcl_is_extracted_from_its_wheel_and_another_wheel_is_rejected(published, tmp_path):
    wheel = (published / "bfcl" / WHEEL.name).read_bytes()
    (tmp_path / WHEEL.name).write_bytes(wheel)
    assets, name = AssetStore(tmp_path, True, SILENT_PROGRESS), "possible_answer/BFCL_v4_multiple.json"
    assert find_file(assets, name).read_bytes() == (published / "bfcl" / name).read_bytes()
    (tmp_path / WHEEL.name).write_bytes(wheel + b" ")
    with pytest.raises(InputError, match="not the published wheel"):
        find_file(assets, name)


def unpack_archive(directory, name, edit=lambda content: content):
    with zipfile.ZipFile(path := directory / "words.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, b"word " * 100)
    path.write_bytes(edit(path.read_bytes()))
    return AssetStore(directory, True, SILENT_PROGRESS).unpack_archive(PinnedAsset(path.name, "unused", "unused"))


@pytest.mark.parametrize("name", ["../out", "in/../../out", "{directory}/out", "..\\out", "C:out", "in/C:/out"])
def test_a_member_outside_the_target_directory_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="would be extracted outside the target directory"):
        unpack_archive(tmp_path, name.format(directory=tmp_path))
    assert list(tmp_path.rglob("*out")) == []


def test_a_corrupt_or_oversized_archive_is_rejected_and_leaves_no_files(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is not a readable zip file"):
        unpack_archive(tmp_path, "a", lambda content: content[:31] + b"\xff" + content[32:])
    monkeypatch.setattr("pytest_modeleval.suites.mobile.assets.MAX_UNPACKED_BYTES", 499)
    with pytest.raises(InputError, match="unpacks to 500 bytes, more than the limit of 499"):
        unpack_archive(tmp_path, "a")
    assert {path.suffix for path in get_cache_directory("data").iterdir()} <= {".lock"}
