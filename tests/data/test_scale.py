"""The scale of the pixels is decided once, and an image reads the same wherever it is met."""

import dataclasses
import json

import numpy as np
import pytest

from hyperjax.data import Options, Preprocessing, open_dataset, open_evaluation, read_images
from tests.data.formats import as_arrays, examples, pixels_of, write_folder, write_image
from tests.data.refusals import refused

KEY = "--config.data.pixel_range"
CLEAN, LABELS = examples(12, (8, 6))
CLEAN[0] = CLEAN[0] % 2  # So dark that, alone, it would pass for 0 and 1.
CLEAN[2, 0, 0] = 255
MASKS = np.uint8(CLEAN > 128)


def stretched(white, dtype):
    return np.rint(CLEAN * (white / 255)).astype(dtype)


# What is stored, the key that it needs, a file type that can hold it, and the bytes that it means.
FORMS = {
    "bytes": (CLEAN, (), ".png", CLEAN),
    "0 and 1 as bytes": (MASKS, (), ".png", 255 * MASKS),
    "0 and 1 as int32": (np.int32(MASKS), (), ".tif", 255 * MASKS),
    "0 and 1 in 16 bits": (np.uint16(MASKS), (), ".png", 255 * MASKS),
    "8 of 16 bits": (np.uint16(CLEAN), (), ".png", CLEAN),
    "10 of 16 bits": (stretched(1023, np.uint16), (), ".png", CLEAN),
    "12 of 16 bits": (stretched(4095, np.uint16), (), ".tif", CLEAN),
    "16 bits": (stretched(65535, np.uint16), (), ".pgm", CLEAN),
    "floats to 1": (np.float32(CLEAN / 255), (), ".tif", CLEAN),
    "floats to 255": (np.float32(CLEAN), (), ".tif", CLEAN),
    "14 of 16 bits": (stretched(16383, np.uint16), (0, 16383), ".png", CLEAN),
    "signed": (np.int32(CLEAN) * 8 - 1000, (-1000, 1040), ".tif", CLEAN),
    "narrow floats": (np.float32(100 + CLEAN / 255 * 0.4), (100, 100.4), ".tif", CLEAN),
    "standardised": (np.float32(CLEAN / 127.5 - 1), (-1, 1), ".tif", CLEAN),
    "dim bytes": (CLEAN // 17, (0, 15), ".png", CLEAN // 17 * 17),
}


def with_dark_test(images):
    return as_arrays({"train": (images, LABELS), "test": (images[:1], LABELS[:1])})


def stored(preprocessing):
    return Preprocessing(**json.loads(json.dumps(dataclasses.asdict(preprocessing))))


@pytest.mark.parametrize("kept_as", ["arrays", "files", "a stream"])
@pytest.mark.parametrize("form", FORMS)
def test_an_image_reads_the_same_in_any_split_file_array_or_company(tmp_path, form, kept_as):
    images, pixel_range, suffix, expected = FORMS[form]
    write_folder(tmp_path / "train", images, LABELS, "012", suffix)
    dark = write_image(tmp_path / "test" / "0" / f"dark{suffix}", images[0])
    source = with_dark_test(images) if kept_as == "arrays" else tmp_path
    options = Options(validation_fraction=0, pixel_range=pixel_range, stream=kept_as == "a stream")
    dataset = open_dataset(source, options)
    order = slice(None) if kept_as == "arrays" else np.argsort(LABELS, kind="stable")
    np.testing.assert_array_equal(pixels_of(dataset.train)[..., 0], expected[order])

    preprocessing = stored(dataset.preprocessing)
    assert preprocessing == dataset.preprocessing
    readings = [
        pixels_of(dataset.test),
        open_evaluation(tmp_path / "test", "012", preprocessing).images,
        open_evaluation({"x": images[:1], "y": [0]}, "012", preprocessing).images,
        *(read_images(given, preprocessing) for given in ([dark], images[:1], [images[0]], images)),
    ]
    for reading in readings:
        np.testing.assert_array_equal(reading[0, ..., 0], expected[0])
    np.testing.assert_array_equal(readings[-1][..., 0], expected)


@pytest.mark.parametrize("trained_on", ["bytes", "floats to 1", "10 of 16 bits", "narrow floats"])
def test_any_model_still_takes_ordinary_pictures(trained_on):
    images, pixel_range, *_ = FORMS[trained_on]
    dataset = open_dataset(with_dark_test(images), Options(pixel_range=pixel_range))
    for given in [CLEAN] if pixel_range else [CLEAN, CLEAN / 255]:
        np.testing.assert_array_equal(read_images(given, dataset.preprocessing)[..., 0], CLEAN)


@pytest.mark.parametrize("cast", [np.int64, np.float32])
def test_a_deep_image_of_another_type_needs_the_key(cast):
    images = stretched(1023, np.uint16)
    preprocessing = open_dataset(with_dark_test(images)).preprocessing
    for given in (images, images // 8):
        with refused("ambiguous", KEY):
            read_images(cast(given), preprocessing)
    found = read_images(cast(images), preprocessing, Options(pixel_range=(0, 1023)))
    np.testing.assert_array_equal(found[..., 0], CLEAN)


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize(
    ("trained", "given"), [(10, 12), (10, 16), (12, 10), (16, 12), (12, 8), (8, 12)]
)
def test_another_bit_depth_is_refused_until_the_key_gives_it(tmp_path, trained, given, is_stated):
    options = Options(pixel_range=(0, 2**trained - 1) if is_stated and trained > 8 else ())
    training = stretched(2**trained - 1, np.uint16 if trained > 8 else np.uint8)
    preprocessing = stored(open_dataset({"x": training, "y": LABELS}, options).preprocessing)
    images = stretched(2**given - 1, np.uint16)
    files = [write_image(tmp_path / str(LABELS[i]) / f"{i:02}.png", images[i]) for i in range(12)]
    readers = [
        lambda keys: open_evaluation({"x": images, "y": LABELS}, "012", preprocessing, keys).images,
        lambda keys: open_evaluation(tmp_path, "012", preprocessing, keys).images[
            np.argsort(np.argsort(LABELS, kind="stable"))
        ],
        lambda keys: read_images(images, preprocessing, keys),
        lambda keys: read_images(files, preprocessing, keys),
    ]
    for read in readers:
        with refused(KEY):
            read(options.for_evaluation())
        found = read(options.for_evaluation(pixel_range=(0, 2**given - 1)))
        np.testing.assert_array_equal(found[..., 0], CLEAN)


def test_images_on_two_scales_are_not_read_together():
    with refused("ambiguous", KEY):
        read_images([CLEAN[2] / 255, np.float32(CLEAN[2])], Preprocessing(8, 6, 1))


def test_each_kind_of_file_in_one_folder_has_its_own_scale(tmp_path):
    for form in ("bytes", "10 of 16 bits", "floats to 1"):
        images, _, suffix, _ = FORMS[form]
        write_folder(tmp_path / "train", images, LABELS, suffix=form + suffix)
        write_image(tmp_path / "test" / "cat" / (form + suffix), images[2])
    np.testing.assert_array_equal(open_dataset(tmp_path).test.images[..., 0], [CLEAN[2]] * 3)


def test_a_test_source_does_not_move_the_scale(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.float32(CLEAN[1:]), y=LABELS[1:])
    options = Options(test_source=tmp_path / "other.npz", validation_fraction=0)
    dataset = open_dataset({"x": CLEAN / 255, "y": LABELS}, options)
    np.testing.assert_array_equal(dataset.train.images[..., 0], CLEAN)
    np.testing.assert_array_equal(dataset.test.images[..., 0], CLEAN[1:])


def test_generated_images_are_made_from_scaled_ones():
    def generated(images):
        return open_dataset({"x": images, "y": LABELS}, Options(test_source="affine:")).test.images

    np.testing.assert_array_equal(generated(stretched(1023, np.uint16)), generated(CLEAN))


def test_the_cache_follows_the_key(tmp_path):
    write_folder(tmp_path, np.uint16(CLEAN) * 4, LABELS)
    full = open_dataset(tmp_path).test.images
    half = open_dataset(tmp_path, Options(pixel_range=(0, 2047))).test.images
    np.testing.assert_array_equal(half, full // 2)


@pytest.mark.parametrize(
    "images",
    [100 + CLEAN / 255 * 0.4, CLEAN / 255e3, 0.5 + CLEAN / 255e3, 30000 + np.uint16(CLEAN)],
)
def test_images_that_would_be_one_shade_are_refused(images):
    with refused("x_train", "one shade", KEY):
        open_dataset(with_dark_test(images))


def test_training_images_on_another_scale_than_the_test_are_refused():
    with refused("x_train", KEY):
        open_dataset(with_dark_test(CLEAN / 255) | {"x_test": np.float32(CLEAN[2:3])})


def test_a_loss_of_most_shades_is_refused_and_dim_bytes_are_reported(caplog):
    with refused("a few shades", KEY):
        open_dataset({"x": 100 + CLEAN / 50, "y": LABELS})
    open_dataset({"x": CLEAN // 64, "y": LABELS})
    assert "nearly black" in caplog.text
    assert KEY in caplog.text


def test_only_a_range_that_the_user_gave_clips():
    arrays, bright = {"x": stretched(1023, np.uint16), "y": LABELS}, np.full((5, 8, 6), 1100, "u2")
    with refused("1100", "0 to 1023", KEY):
        read_images(bright, open_dataset(arrays).preprocessing)
    for white in (511, 1000, 1050):
        window = open_dataset(arrays, Options(pixel_range=(0, white))).preprocessing
        assert (read_images(bright, window) == 255).all()


@pytest.mark.parametrize("trained_on", ["bytes", "floats to 1"])
@pytest.mark.parametrize("images", [CLEAN / 64 - 2, CLEAN / 128])
def test_prediction_refuses_normalised_images(trained_on, images):
    preprocessing = open_dataset(with_dark_test(FORMS[trained_on][0])).preprocessing
    with refused("ambiguous", KEY):
        read_images(images, preprocessing)


@pytest.mark.parametrize("value", [255, (1, 1), (5, 0), (0, 1, 2)])
def test_a_range_is_two_rising_numbers(value):
    with refused(f"{KEY} must be"):
        Options(pixel_range=value)
