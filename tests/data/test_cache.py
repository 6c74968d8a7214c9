"""The cache never gives wrong data, mends itself, and keeps to its limit."""

import os

import numpy as np
import pytest

from hyperjax.data import cache, open_dataset
from tests.data.formats import examples, write_folder
from tests.data.refusals import refused


def entries(home):
    return set((home / "cache").rglob("*.npz"))


def not_cached():
    pytest.fail("It was computed again.")


def test_no_flipped_bit_changes_the_result(home):
    # Long enough that a reader who stops early has not reached the end of the member.
    pixels = examples(36, (32, 32, 3))[0]
    cache.cached(["pixels"], [], pixels.copy)
    (path,) = entries(home)
    sound = path.read_bytes()
    shape = sound.index(b"(36, 32")
    random = np.random.default_rng(0)
    places = [*range(0, 200), *range(len(sound) - 450, len(sound), 3), len(sound) // 2]
    flips = [(place, random.integers(8)) for place in places]
    flips += [(shape + offset, bit) for offset in range(14) for bit in range(4)]
    for place, bit in flips:
        damaged = bytearray(sound)
        damaged[place] ^= 1 << bit
        path.write_bytes(damaged)
        np.testing.assert_array_equal(
            cache.cached(["pixels"], [], pixels.copy), pixels, strict=True
        )


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-30], lambda b: bytes(len(b))])
def test_a_damaged_entry_is_replaced(home, damage):
    cache.cached(["ramp"], [], lambda: np.arange(9))
    (path,) = entries(home)
    path.write_bytes(damage(path.read_bytes()))
    for compute in (lambda: np.arange(9), not_cached):
        np.testing.assert_array_equal(cache.cached(["ramp"], [], compute), np.arange(9))


def test_the_entries_that_were_used_longest_ago_make_room(home, monkeypatch):
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", f"{350_000 / 2**30:.9f}")
    folder = home / "cache" / "hyperjax"
    folder.mkdir(parents=True)
    abandoned, foreign = folder / f"partial-{'0' * 32}.npz", folder / "mine.txt"
    for file in (abandoned, foreign):
        file.write_bytes(bytes(100_000))
    for name in "abcdef":
        for path in folder.iterdir():  # A clock may not tick between two writes.
            os.utime(path, (0, path.stat().st_mtime - 10))
        cache.cached(["a"], [], not_cached if name != "a" else lambda: np.zeros(100_000, np.uint8))
        cache.cached([name], [], lambda: np.zeros(100_000, np.uint8))
    cache.cached(["too large"], [], lambda: np.zeros(400_000, np.uint8))
    assert len(entries(home)) == 3
    for name in "aef":
        cache.cached([name], [], not_cached)
    assert foreign.exists()
    assert not abandoned.exists()


def test_small_entries_do_not_pile_up(home, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 4)
    for subject in range(9):
        cache.cached([subject], [], lambda: np.zeros(1))
    assert len(entries(home)) == 4


def test_a_limit_of_zero_keeps_nothing_and_a_bad_one_is_named(home, tmp_path, monkeypatch):
    write_folder(tmp_path, *examples(12))
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", "0")
    open_dataset(tmp_path)
    assert not entries(home)
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", "2GB")
    with refused("HYPERJAX_CACHE_GIB", "'2GB'"):
        open_dataset(tmp_path)


def test_it_hits_where_savez_stores_every_keyword(home, monkeypatch):
    """As NumPy's does before 2.2."""
    savez = np.savez

    def old_savez(file, **arrays):
        savez(file, **{key.replace("allow_", "stored_"): x for key, x in arrays.items()})

    monkeypatch.setattr(np, "savez", old_savez)
    for compute in (lambda: np.arange(9), not_cached):
        np.testing.assert_array_equal(cache.cached(["ramp"], [], compute), np.arange(9))
