"""The SQLite store: its size limit, concurrent writers and its file."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.core.hashing import compute_cache_key
from pytest_modeleval.storage import cache


def open_cache():
    return contextlib.closing(cache.Cache(pytest.fail))


def test_the_least_recently_used_entries_are_evicted_at_the_size_limit(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 200_000)
    with open_cache() as store:
        for number in range(400):
            store.put((compute_cache_key(number), bytes(1000)))
            assert store.get(compute_cache_key(0))
        assert [bool(store.get(compute_cache_key(number))) for number in (1, 399)] == [False, True]
    assert (get_cache_directory("replies") / "replies-2.sqlite").stat().st_size < 220_000


def test_several_connections_can_write_concurrently():
    def write_entries(writer_name):
        with open_cache() as store:
            for number in range(100):
                store.put((compute_cache_key(writer_name, number), b"%d" % number))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_entries, "abc"))
    with open_cache() as store:
        for writer_name in "abc":
            assert all(store.get(compute_cache_key(writer_name, number)) == b"%d" % number for number in range(100))


def test_the_files_of_the_previous_format_are_deleted():
    old_paths = [get_cache_directory("replies") / name for name in ("replies-1.sqlite", "replies-1.sqlite-journal")]
    for path in old_paths:
        path.touch()
    with open_cache() as store:
        assert store.get(b"key") is None
    assert not any(path.exists() for path in old_paths)
