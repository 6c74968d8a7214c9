"""The cache of decoded images never gives wrong data, mends itself, and keeps to its limit."""

import numpy as np
import pytest
from PIL import Image

from hyperjax.data import Options, open_dataset
from tests.data.formats import examples, pairs, write_folder
from tests.data.refusals import refused

# Large enough that diskcache gives their pixels a file of their own.
TRAIN = examples(12, (32, 32, 3))


def training_pixels(folder):
    for split in ("train", "test"):
        if not (folder / split).exists():
            write_folder(
                folder / split, *(part[: None if split == "train" else 3] for part in TRAIN)
            )
    train = open_dataset(folder, Options(validation_fraction=0)).train
    return pairs(train.images, train.labels)


def entries(home):
    return set((home / "cache").rglob("*.val"))


def flipped(place):
    return lambda content: content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-30], lambda b: bytes(len(b)), *map(flipped, (0, 30, 90, 9000))],
)
def test_a_damaged_entry_is_replaced(home, tmp_path, monkeypatch, damage):
    training_pixels(tmp_path)
    (path,) = entries(home)
    path.write_bytes(damage(path.read_bytes()))
    assert training_pixels(tmp_path) == pairs(*TRAIN)
    monkeypatch.delattr(Image, "open")
    assert training_pixels(tmp_path) == pairs(*TRAIN)


def test_the_entries_keep_to_the_limit_and_the_last_used_stay(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", f"{200_000 / 2**30:.9f}")
    for name in "abcdef":
        training_pixels(tmp_path / name)
    files = [file for file in (home / "cache").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) <= 200_000
    monkeypatch.delattr(Image, "open")
    assert training_pixels(tmp_path / "f") == pairs(*TRAIN)


def test_a_limit_of_zero_keeps_nothing_and_a_bad_one_is_named(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", "0")
    training_pixels(tmp_path)
    assert not entries(home)
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", "2GB")
    with refused("HYPERJAX_CACHE_GIB", "'2GB'"):
        training_pixels(tmp_path)


def test_pixels_from_the_cache_may_be_changed(tmp_path):
    training_pixels(tmp_path)
    train = open_dataset(tmp_path, Options(validation_fraction=0)).train
    train.images[:] = np.uint8(0)
    assert training_pixels(tmp_path) == pairs(*TRAIN)
