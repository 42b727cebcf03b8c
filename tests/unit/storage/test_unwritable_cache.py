"""A cache directory that cannot be created."""

from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.system.file_digests import compute_file_digest


def test_an_unwritable_cache_is_disabled_without_an_error(tmp_path, monkeypatch):
    (empty_file := tmp_path / "empty").touch()
    monkeypatch.setenv("MODELEVAL_CACHE_DIR", str(empty_file))
    warnings = []
    assert Cache(warnings.append).get(b"key") is None
    assert "the reply cache is disabled" in warnings[0]
    assert compute_file_digest(empty_file).startswith("e3b0c442")
