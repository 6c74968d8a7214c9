import diskcache
import pytest

from hyperjax.caches import DiskCache, cache_folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = DiskCache("things", 400_000)
    for key in "abc":
        cache.set(key, key.encode() * 100_000)
    assert cache.get("a") == b"a" * 100_000
    cache.set("d", b"d" * 200_000)
    cache.set("too large", bytes(400_001))
    assert [key for key in [*"abcd", "too large"] if cache.get(key)] == ["a", "d"]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= 400_000


def test_an_entry_that_is_damaged_or_pickled_is_missing(tmp_path):
    cache = DiskCache("things", 10**6)
    cache.set("key", bytes(100_000))
    (file,) = tmp_path.rglob("*.val")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert cache.get("key") is None

    class Marks:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    with diskcache.Cache(cache_folder() / "things") as other:
        other["key"] = Marks()
    assert cache.get("key") is None
    assert not (tmp_path / "unpickled").exists()


def test_a_folder_that_cannot_be_written_raises_nothing(tmp_path, caplog):
    (tmp_path / "hyperjax").write_text("a file")
    cache = DiskCache("things", 10**6)
    cache.set("key", b"value")
    assert cache.get("key") is None
    assert "XDG_CACHE_HOME" in caplog.text
