"""What is kept in memory, and what is decoded at a reduced size."""

import types

import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from hyperjax.data import Options, Preprocessing, dataset, loader, open_dataset, read_images
from hyperjax.data.loader import Purpose, generator
from hyperjax.data.preprocessing import _random_box, fit, reduction_factors
from tests.data.formats import examples, write_folder, write_image

CROPS = {"resized_crop": True, "image_size": 8, "validation_fraction": 0}


def open_with(monkeypatch, room, folder, **settings):
    monkeypatch.setattr(dataset, "room_for_images", lambda: room)
    return open_dataset(folder, Options(**settings))


@pytest.fixture
def opened(monkeypatch):
    files, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda f, **named: files.append(f) or real(f, **named))
    return files


def test_large_data_is_kept_if_it_fits_and_nothing_else_depends_on_that(
    tmp_path, monkeypatch, opened
):
    write_folder(tmp_path, *examples(30, (8, 6, 3)))
    size = 30 * 8 * 6 * 3
    monkeypatch.setattr(dataset, "_LARGE_BYTES", size - 1)
    monkeypatch.setattr("hyperjax.data.loader._SAMPLE", 5)
    stream = open_with(monkeypatch, size - 1, tmp_path, normalise=True)
    opened.clear()
    kept = open_with(monkeypatch, size, tmp_path, normalise=True)
    assert len(opened) == 5  # A split is decoded only when it is used.
    assert stream.train.images is None
    rows = [range(len(kept.train))]
    np.testing.assert_array_equal(kept.train.images, next(stream.train.batches(rows)))
    assert kept.preprocessing == stream.preprocessing
    assert kept.train.fingerprint() == stream.train.fingerprint()
    np.testing.assert_array_equal(kept.train.identities(), stream.train.identities())


@pytest.mark.parametrize(
    ("room", "stream", "is_kept"), [(10**6, None, True), (4000, None, False), (10**6, True, False)]
)
def test_the_originals_of_crops_are_decoded_once_if_they_fit(
    tmp_path, monkeypatch, opened, room, stream, is_kept
):
    for seed, shape in enumerate([(20, 30, 3), (90, 140, 3), (141, 87), (77, 99, 4)]):
        for suffix in [".png"] if shape[-1] == 4 else [".png", ".jpg"]:
            write_folder(tmp_path, *examples(3, shape, seed=seed), suffix=f"{seed}{suffix}")
    reference = open_dataset(tmp_path, Options(**CROPS, stream=True)).train
    rows = [range(len(reference))]
    expected = [next(reference.batches(rows, seed)) for seed in range(3)]
    train = open_with(monkeypatch, room, tmp_path, **CROPS, stream=stream).train
    opened.clear()
    np.testing.assert_array_equal([next(train.batches(rows, s)) for s in range(3)], expected)
    assert len(opened) == len(train) * (1 if is_kept else 3)


@pytest.fixture
def photos(tmp_path):
    """Smooth pictures, with every EXIF orientation."""
    for index, coarse in enumerate(examples(16, (4, 5, 3))[0]):
        exif = Image.Exif()
        exif[274] = 1 + index % 8
        picture = Image.fromarray(coarse).resize((403, 301), Image.Resampling.BICUBIC)
        write_image(tmp_path / str(index % 2) / f"{index}.jpg", picture, exif=exif, quality=95)
    return tmp_path


def crops_of(split):
    return next(split.batches([range(len(split))], seed=3))


def crops_of_whole_images(split, side=8):
    """The same draws, from arrays, which are never reduced."""
    images = [
        np.asarray(ImageOps.exif_transpose(Image.open(split.name(i)))) for i in range(len(split))
    ]
    size = Preprocessing(side, side, 3)
    return np.array([fit(x, size, "", generator(3, Purpose.CROP, i)) for i, x in enumerate(images)])


def test_only_random_crops_are_from_reduced_jpegs(photos):
    new = open_dataset(photos, Options(**CROPS))
    whole = crops_of_whole_images(new.train)
    assert 0 < np.abs(crops_of(new.train).astype(int) - whole).mean() < 2
    resumed = open_dataset(photos, Options(**CROPS), preprocessing=new.preprocessing)
    np.testing.assert_array_equal(crops_of(resumed.train), crops_of(new.train))
    in_full = open_dataset(photos, Options(**CROPS, reduced_decoding=False))
    np.testing.assert_array_equal(crops_of(in_full.train), whole)
    for split in (new.train, new.test):
        files = [split.name(index) for index in range(len(split))]
        scored = next(split.batches([range(len(split))]))
        np.testing.assert_array_equal(scored, read_images(files, new.preprocessing))


@pytest.mark.parametrize("stream", [None, True])
def test_crops_of_tall_jpegs_are_those_of_their_arrays(tmp_path, stream):
    write_folder(tmp_path, *examples(30, (200, 130, 3)), suffix=".jpg")
    train = open_dataset(tmp_path, Options(**CROPS | {"image_size": 90}, stream=stream)).train
    np.testing.assert_array_equal(crops_of(train), crops_of_whole_images(train, 90))


def test_no_crop_of_a_reduced_image_is_enlarged():
    random = np.random.default_rng(0)
    for height, width in [(3000, 4000), (375, 500), (100, 9000), (5000, 300), (700, 900)]:
        (factor,) = reduction_factors(np.array([[height, width, 3]]), Preprocessing(32, 48, 3))
        boxes = np.array([_random_box((height, width), 1.5, random) for _ in range(500)])
        spare = (boxes[:, 2:] - boxes[:, :2]) / factor / (48, 32)
        assert spare.min() > 1 - 1e-9
        assert factor == 8 or spare.min() < 4


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/slurm/job/step\n", "slurm/job/memory.max"),
        ("0::/\n", "memory.max"),
        ("5:cpu:/a\n4:memory:/docker/b\n0::/\n", "memory/memory.limit_in_bytes"),
    ],
)
def test_room_is_half_of_what_a_job_may_use_or_of_what_is_free(tmp_path, monkeypatch, groups, file):
    monkeypatch.setattr(loader, "_OWN_GROUPS", tmp_path / "self" / "cgroup")
    monkeypatch.setattr(loader, "_GROUPS", tmp_path)
    assert loader.host_memory() <= psutil.virtual_memory().total
    for name, text in {"self/cgroup": groups, "slurm/memory.max": "max\n", file: "8192\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert loader.room_for_images() == 4096
    memory = types.SimpleNamespace(total=10**9, available=6144)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert loader.room_for_images() == 3072
