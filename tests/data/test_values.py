"""Unscaled float32: signed floats, series and many channels."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from hyperjax.data import (
    Options,
    Preprocessing,
    as_picture,
    augment,
    find_inputs,
    open_dataset,
    open_evaluation,
    read_images,
)
from tests.data.formats import as_arrays, pixels_of, write_image
from tests.data.refusals import refused

LABELS = np.arange(12) % 3
FLOATS = Options(dtype="float32", validation_fraction=0)
SERIES = dataclasses.replace(FLOATS, layout="NTC")
jitted_augment = jax.jit(augment, static_argnums=2)


def signed(*shape):
    return np.random.default_rng(0).normal(size=(12, *shape)).astype(np.float32)


def opened(x, options=FLOATS, **changes):
    arrays = as_arrays(dict.fromkeys(["train", "test"], (x, LABELS)))
    return open_dataset(arrays, dataclasses.replace(options, **changes))


def write_table(folder, files):
    rows = [
        f"{file},{label},{split}" for split in ("train", "test") for file, label in files(split)
    ]
    (folder / "labels.csv").write_text("\n".join(["file,class,split", *rows]))
    return folder / "labels.csv"


@pytest.mark.parametrize(
    ("kind", "stream"), [(np.float32, False), (np.float64, True), (">f4", False), (np.int16, False)]
)
@pytest.mark.parametrize(
    ("layout", "shape", "axes"),
    [
        ("NTC", (20, 3), (0, 1, 2)),
        ("NTC", (20, 1), (0, 1, 2)),
        ("NCT", (20, 40), (0, 2, 1)),
        ("NHWC", (5, 5, 103), (0, 1, 2, 3)),
        ("NCHW", (6, 7, 4), (0, 3, 1, 2)),
    ],
)
def test_values_reach_training_evaluation_and_prediction_unchanged(
    layout, shape, axes, kind, stream
):
    stored = (1000 * signed(*shape)).astype(kind)
    given = stored.transpose(axes)
    dataset = opened(given, layout=layout, stream=stream)
    preprocessing = Preprocessing(
        **json.loads(json.dumps(dataclasses.asdict(dataset.preprocessing)))
    )
    assert preprocessing == dataset.preprocessing and preprocessing.shape == shape
    scored = open_evaluation({"x": given, "y": LABELS}, "012", preprocessing)
    predicted = [read_images(x, preprocessing) for x in (given, list(given))]
    for values in (pixels_of(dataset.train), scored.images, *predicted):
        np.testing.assert_array_equal(values, stored.astype(np.float32), strict=True)
        np.testing.assert_array_equal(preprocessing.as_values(values), values)
    assert (preprocessing.mean, preprocessing.std) == ((0,), (1,))


def test_three_axes_of_floats_need_a_layout_unless_they_are_square():
    with refused("ambiguous", "--config.data.layout=NHW", "NTC or NCT for series"):
        opened(signed(20, 3))
    assert opened(signed(20, 3), layout="NHW").preprocessing.shape == (20, 3, 1)
    assert opened(signed(9, 9)).preprocessing.shape == (9, 9, 1)


def test_a_given_layout_replaces_the_runs(tmp_path):
    x = signed(5, 5)
    preprocessing, options = opened(x, SERIES).preprocessing, SERIES.for_evaluation(layout="NCT")
    np.save(tmp_path / "x.npy", turned := x.swapaxes(1, 2))
    found = [
        given.example for given in find_inputs(str(tmp_path / "x.npy"), preprocessing, options)
    ]
    np.testing.assert_array_equal(read_images(found, preprocessing, options), x)
    scored = open_evaluation({"x": turned, "y": LABELS}, "012", preprocessing, options)
    np.testing.assert_array_equal(scored.images, x)


def test_series_of_bytes_are_scaled_as_pixels_are():
    x = np.arange(12 * 7 * 3, dtype=np.uint8).reshape(12, 7, 3)
    dataset = opened(x, dtype="uint8", layout="NTC")
    np.testing.assert_array_equal(dataset.train.images, x, strict=True)


@pytest.mark.parametrize("stream", [False, True])
def test_each_channel_is_normalised_by_itself_whatever_its_size(stream, caplog):
    x = signed(50, 5) * np.float32([0.1, 1e-9, 1e20, 1, 0]) + np.float32([1e4, 0, 0, -3, 7])
    preprocessing = opened(x, SERIES, normalise=True, stream=stream).preprocessing
    np.testing.assert_allclose(preprocessing.mean, x.mean((0, 1), float), 1e-9)
    np.testing.assert_allclose(preprocessing.std, [*x.std((0, 1), float)[:4], 1], 1e-9)
    np.testing.assert_allclose(preprocessing.normalise(x).std((0, 1)), [1, 1, 1, 1, 0], 1e-4)
    pixels = preprocessing.as_pixels(x)
    assert (pixels.min((0, 1)).tolist(), pixels.max((0, 1)).tolist()) == ([0] * 5, [1, 1, 1, 1, 0])
    assert not caplog.text


def test_the_statistics_of_a_config_for_pixels_do_not_hold_for_floats():
    names = ["airplane", "automobile", "deer", "frog", "ship", "truck"]
    x = 100 + signed(4, 4, 3)
    options = dataclasses.replace(FLOATS, normalise=True, mean=0.5, statistics_of="tfds:cifar10")
    dataset = open_dataset({"x": x, "y": names * 2}, options)
    np.testing.assert_allclose(dataset.preprocessing.mean, 100, atol=1)


@pytest.mark.parametrize(
    ("x", "phrase"),
    [
        (100 + signed(9, 2), "--config.data.normalise"),
        (1e-6 * signed(9, 2), "--config.data.normalise"),
        (1e3 * signed(9, 2), "--config.data.normalise"),
        (np.float64([0, 1e9]) + signed(9, 2), "Channel 1 of x_train"),
    ],
)
def test_values_that_a_model_would_not_learn_from_are_reported(x, phrase, caplog):
    opened(signed(9, 2), SERIES)
    assert not caplog.text
    opened(x, SERIES)
    assert phrase in caplog.text


@pytest.mark.parametrize("x", [signed(9, 9), 100 + signed(9, 9) / 20])
def test_what_eight_bits_cannot_hold_points_to_floats(x):
    with refused("--config.data.dtype=float32"):
        opened(x, dtype="uint8")


@pytest.mark.parametrize(
    ("bad", "phrase"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e39, "beyond")]
)
def test_what_is_no_float32_is_refused_with_its_place_in_the_users_axes(bad, phrase):
    x = signed(3, 20).astype(float)
    preprocessing = opened(x, layout="NCT").preprocessing
    x[7, 2, 15] = x[9, 0, 0] = bad
    with refused("x_train", phrase, "[7, 2, 15]"):
        opened(x, layout="NCT")
    with refused(phrase, "[7, 2, 15]"):
        read_images(x, preprocessing)
    with refused("images[7]", phrase, "[2, 15]"):
        read_images(list(x), preprocessing)


@pytest.mark.parametrize(
    ("options", "key", "value", "flag"),
    [
        (SERIES, "flip", 0.5, "flip=0.0"),
        (SERIES, "rotation", 5, "rotation=0.0"),
        (SERIES, "image_size", 8, "image_size='()'"),
        (SERIES, "crop_fraction", 0.5, "crop_fraction=1.0"),
        (FLOATS, "resized_crop", True, "resized_crop=False"),
        (FLOATS, "canvas", 40, "canvas=0"),
        (FLOATS, "channels", 3, "channels=0"),
        (FLOATS, "pixel_range", (0, 1), "pixel_range='()'"),
        (FLOATS, "test_source", "affine:", ""),
        (FLOATS, "dtype", "float16", "dtype"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(options, key, value, flag):
    with refused(f"--config.data.{flag}" if flag else value):
        opened(signed(9, 9), options, **{key: value})


def test_nothing_is_stretched_in_time_or_given_other_channels():
    series, grey = opened(signed(20, 3), SERIES).preprocessing, opened(signed(9, 9)).preprocessing
    for x, preprocessing, phrase in [
        (signed(21, 3), series, "21 steps and 3 channels"),
        (signed(20, 1), series, "takes 20 and 3"),
        (signed(20), series, "(series, steps, channels)"),
        (signed(9, 9, 3), grey, "3 channels"),
    ]:
        with refused(phrase):
            read_images(x, preprocessing)
        with refused(phrase):
            open_evaluation({"x": x, "y": LABELS}, "012", preprocessing)
    with refused("images of 28×28", "layout=NTC"):
        open_dataset("sample", SERIES)


def test_floats_are_resized_as_floats():
    x = np.broadcast_to(signed(1, 1, 3), (12, 8, 8, 3))
    np.testing.assert_allclose(opened(x, image_size=5).train.images, x[:, :5, :5], 1e-6)


def test_a_shift_in_time_repeats_the_ends():
    x = np.broadcast_to(100 + np.arange(10.0)[:, None] + [0, 50], (64, 10, 2))
    keys = jax.random.split(jax.random.key(0), len(x))
    shifted = np.asarray(jitted_augment(keys, x, dataclasses.replace(SERIES, pad_crop=2)))
    expected = [x[0, np.clip(np.arange(10) + shift, 0, 9)] for shift in range(-2, 3)]
    np.testing.assert_array_equal(np.unique(shifted, axis=0), expected)


def test_no_black_moves_into_floats():
    keys, x = jax.random.split(jax.random.key(0), 4), np.full((4, 6, 6, 5), 100.0)
    moved = jitted_augment(keys, x, dataclasses.replace(FLOATS, pad_crop=2, rotation=45))
    np.testing.assert_allclose(moved, x, 1e-6)


def test_files_of_floats_are_cached_apart_from_their_bytes(tmp_path):
    x = np.abs(signed(5, 6, 1)) / 10
    table = write_table(
        tmp_path,
        lambda split: [(write_image(tmp_path / f"{split}{i}.tif", x[i]), i % 3) for i in range(9)],
    )
    assert open_dataset(table, Options(validation_fraction=0)).train.images.dtype == np.uint8
    np.testing.assert_array_equal(open_dataset(table, FLOATS).train.images, x[:9], strict=True)


def test_a_table_lists_series_in_npy_files(tmp_path):
    x = signed(4, 4)[:9]

    def files(split):
        for i, series in enumerate(x):
            np.save(tmp_path / f"{split}{i}.npy", series)
            yield f"{split}{i}.npy", i % 3

    table = write_table(tmp_path, files)
    np.testing.assert_array_equal(open_dataset(table, SERIES).train.images, x)
    transposed = open_dataset(table, dataclasses.replace(SERIES, layout="NCT"))
    np.testing.assert_array_equal(transposed.train.images, x.swapaxes(1, 2))
    np.save(tmp_path / "train5.npy", signed(3, 4)[0])
    assert open_dataset(table, SERIES).train.lengths.tolist() == [4] * 5 + [3] + [4] * 3
    with refused("train5.npy", "3 steps"):  # A run that began with one length keeps to it.
        open_dataset(table, SERIES, preprocessing=transposed.preprocessing)
    np.save(tmp_path / "train5.npy", np.where(np.eye(4, k=2), np.nan, 0))
    with refused("train5.npy", "NaN", "[0, 2]"):
        open_dataset(table, SERIES)


@pytest.mark.parametrize(
    ("layout", "shape"), [("NTC", (9, 3)), ("", (9, 9)), ("", (9, 9, 1)), ("NCHW", (2, 9, 9))]
)
def test_files_of_one_example_or_of_many_are_found_for_prediction(layout, shape, tmp_path):
    x = signed(*shape)
    dataset = opened(x, layout=layout)
    (tmp_path / "folder").mkdir()
    np.save(tmp_path / "folder" / "one.npy", x[0])
    np.save(tmp_path / "many.npy", x)
    np.savez(tmp_path / "many.npz", x_test=x, ids=LABELS)
    for file, count, last in [
        ("folder", 1, "folder/one.npy"),
        ("folder/one.npy", 1, "folder/one.npy"),
        ("many.npy", 12, "many.npy[11]"),
        ("many.npz", 12, "many.npz:x_test[11]"),
    ]:
        names, found = zip(*find_inputs(str(tmp_path / file), dataset.preprocessing), strict=True)
        assert names[-1] == f"{tmp_path}/{last}"
        read = read_images(found, dataset.preprocessing)
        np.testing.assert_array_equal(read, dataset.test.images[:count])


def test_a_series_is_drawn_as_a_plot():
    rising = np.linspace(100, 101, 30, dtype=np.float32)[:, None]
    preprocessing = opened(np.stack([rising] * 12), SERIES).preprocessing
    heights = -as_picture(rising, preprocessing).sum(-1).argmin(0)
    assert (np.diff(heights) >= 0).all() and np.ptp(heights) > 80
