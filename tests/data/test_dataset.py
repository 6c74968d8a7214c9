"""Splits, subsets, statistics and the matching of classes."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from hyperjax.data import Options, Preprocessing, open_dataset, open_evaluation, read_images
from tests.data import formats
from tests.data.formats import as_arrays, examples, pixels_of, two_splits
from tests.data.refusals import refused

TINY = Preprocessing(4, 4, 1)


def numbered(labels, **more):
    """Images that are filled with their own index."""
    images = np.arange(len(labels), dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)
    return {"x": images, "y": labels, **more}


def members(split):
    return split.images[:, 0, 0, 0].tolist()


def counts(split):
    return np.bincount(split.labels).tolist()


UNEVEN = numbered(np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [150, 50, 3])))


def test_made_splits_are_stratified_and_share_nothing():
    dataset = open_dataset(UNEVEN)
    splits = dataset.train, dataset.validation, dataset.test
    assert list(map(counts, splits)) == [[108, 36, 1], [12, 4, 1], [30, 10, 1]]
    assert sorted(index for split in splits for index in members(split)) == list(range(203))
    for split in splits:
        np.testing.assert_array_equal(split.labels, UNEVEN["y"][members(split)])
        assert split.name(1) == f"x[{members(split)[1]}]"


def test_a_made_test_split_depends_on_its_seed_and_not_on_the_training_options():
    def test(**settings):
        return members(open_dataset(UNEVEN, Options(**settings)).test)

    assert test() == test() == test(validation_fraction=0.3, per_class=5) != test(split_seed=1)


def test_leaving_out_a_class_moves_no_other_image_to_the_test():
    full, fewer = open_dataset(UNEVEN), open_dataset(UNEVEN, Options(exclude_classes=["0"]))
    assert members(fewer.test) == [i for i in members(full.test) if UNEVEN["y"][i] != 0]


@pytest.mark.parametrize("prefix", ["", "affine:"])
def test_a_source_that_is_its_own_test_source_is_not_tested_on_training_images(tmp_path, prefix):
    np.savez(path := tmp_path / "all.npz", **UNEVEN)
    dataset = open_dataset(path, Options(test_source=f"{prefix}{path}"))
    assert (len(dataset.train), len(dataset.test)) == (145, 41)


def test_no_validation_split():
    assert open_dataset(UNEVEN, Options(validation_fraction=0)).validation is None


def test_one_image_a_class_is_refused():
    with refused("one image a class"):
        open_dataset(numbered([0, 1, 2]))


@pytest.mark.parametrize("on_validation", [False, True])
def test_a_source_with_validation_but_no_test(on_validation):
    arrays = as_arrays({"train": examples(30), "val": examples(9, seed=1)})
    dataset = open_dataset(arrays, Options(test_on_validation=on_validation))
    given, made = (dataset.validation, dataset.test)[:: -1 if on_validation else 1]
    np.testing.assert_array_equal(given.images, arrays["x_val"])
    assert len(dataset.train) + len(made) == 30


def test_a_seeded_subset_has_exactly_that_many_a_class():
    first, again, other = (
        open_dataset(UNEVEN, Options(per_class=20, split_seed=seed)) for seed in (0, 0, 1)
    )
    assert (counts(first.train), counts(first.validation)) == ([20, 20, 1], [2, 2, 1])
    assert members(first.train) == members(again.train) != members(other.train)
    assert not set(members(first.train)) & set(members(first.validation))


def test_classes_are_left_out_of_every_split_and_an_absent_one_is_refused():
    arrays = UNEVEN | {"class_names": list("ABC")}
    dataset = open_dataset(arrays, Options(exclude_classes="B"))
    assert dataset.class_names == ("A", "C")
    for split in (dataset.train, dataset.validation, dataset.test):
        np.testing.assert_array_equal(2 * split.labels, UNEVEN["y"][members(split)])
    with refused("no class 'Z'", "'A', 'B', 'C'", "--config.data.exclude_classes"):
        open_dataset(arrays, Options(exclude_classes=("B", "Z")))
    with refused("exclude_classes", "leaves nothing"):
        open_dataset(arrays, Options(exclude_classes=list("ABC")))


def test_numbered_classes_can_be_named():
    options = Options(class_names=("x", "y", "z"), exclude_classes=("y",))
    dataset = open_dataset(UNEVEN, options)
    assert dataset.class_names == ("x", "z")
    split = open_evaluation(numbered([2, 1, 0]), dataset.class_names, TINY, options)
    assert (members(split), split.labels.tolist()) == ([0, 2], [1, 0])


@pytest.mark.parametrize(
    ("labels", "model", "expected"),
    [
        (["cat", "ant"], ["cat", "bee", "ant"], [0, 2]),
        ([2, 10], ["2", "5", "10"], [0, 2]),
        ([1, 2], ["0", "1", "2"], [1, 2]),
        ([2, 0], ["cat", "bee", "ant"], [2, 0]),
        ([3, 1], ["cat", "bee", "ant"], [2, 0]),
        ([3, 1, 2], ["0", "1", "2"], [2, 0, 1]),
        ([2, 0, 1], ["1", "2", "3"], [2, 0, 1]),
    ],
)
def test_classes_match_by_name_and_bare_numbers_by_position(labels, model, expected, caplog):
    assert open_evaluation(numbered(labels), model, TINY).labels.tolist() == expected
    assert ("matched by position" in caplog.text) == any(str(y) not in model for y in labels)


@pytest.mark.parametrize(
    ("labels", "model", "phrases"),
    [
        (["ant", "dog"], ["ant", "bee"], ["'dog'", "'bee'"]),
        ([0, 1, 2], ["0", "1"], ["'2'"]),
        ([1, 3], ["0", "1", "2"], ["'3'"]),
        ([0, 1, 2], ["ant", "bee"], ["'2'"]),
        (["ant", "bee"], ["0", "1"], ["'ant'", "--config.data.class_names"]),
    ],
)
def test_a_class_that_the_model_never_saw_is_refused(labels, model, phrases):
    with refused("never saw", *phrases):
        open_evaluation(numbered(labels), model, TINY)


def test_unused_and_excluded_classes_are_not_held_against_a_source():
    arrays = numbered([0, 1, 3], class_names=["bee", "dog", "eel", "ant"])
    split = open_evaluation(arrays, ["ant", "bee"], TINY, Options(exclude_classes=["dog"]))
    assert (members(split), split.labels.tolist()) == ([0, 2], [1, 0])


def test_positions_are_not_guessed_once_training_left_out_a_class():
    options = Options(exclude_classes=["bee"])
    with refused("ambiguous", "exclude_classes"):
        open_evaluation(numbered([0, 1]), ["ant", "cat"], TINY, options)


def test_evaluation_takes_the_test_split_or_everything():
    arrays = as_arrays(two_splits((4, 4, 1), classes=3))
    np.testing.assert_array_equal(open_evaluation(arrays, "012", TINY).images, arrays["x_test"])
    assert members(open_evaluation(UNEVEN, "012", TINY)) == list(range(203))


def test_channels_that_cannot_be_converted_are_refused_before_streaming():
    with refused("5 channels", "takes 1"):
        arrays = {"x": np.zeros((2, 8, 8, 5)), "y": [0, 1]}
        open_evaluation(arrays, "01", TINY, Options(stream=True))


def test_digits_are_centred_for_training_and_real_affnist_is_taken_as_it_is(tmp_path):
    digits, labels = examples(20, (28, 28), classes=10)
    moved = examples(10, (40, 40), classes=10, seed=1)
    path = formats.write_affnist(tmp_path / "test.mat", *moved)
    options = Options(canvas=40, test_source=path, validation_fraction=0)
    dataset = open_dataset({"x": digits, "y": labels}, options)
    centred = np.pad(digits, ((0, 0), (6, 6), (6, 6)))
    np.testing.assert_array_equal(dataset.train.images[..., 0], centred)
    np.testing.assert_array_equal(dataset.test.images[..., 0], moved[0])
    assert "generated" not in dataset.test.description


def test_large_images_shrink_onto_the_canvas():
    arrays = {"x": np.ones((10, 64, 48)), "y": np.arange(10) % 2}
    image = open_dataset(arrays, Options(canvas=40)).test.images[0, ..., 0]
    np.testing.assert_array_equal(image, np.pad(np.full((40, 30), 255), ((0, 0), (5, 5))))


def test_the_evaluation_crop_keeps_224_of_256():
    image = examples(1, (256, 300, 3))[0]
    cropped = read_images(image, Preprocessing(224, 224, 3, crop_fraction=224 / 256))
    np.testing.assert_array_equal(cropped, image[:, 16:240, 38:262])


def test_shrinking_averages_rather_than_aliases():
    stripes = np.tile(np.uint8([0, 0, 255]), (1, 36, 12))
    shrunk = read_images(stripes, Preprocessing(12, 12, 1))
    np.testing.assert_allclose(shrunk[0, :, 1:-1], 85, atol=1)


@pytest.mark.parametrize("stream", [False, True])
def test_statistics_are_measured_on_the_training_split(stream):
    images, labels = examples(60)
    images[..., 1] //= 2
    images[..., 2] = 51
    dataset = open_dataset({"x": images, "y": labels}, Options(normalise=True, stream=stream))
    inputs = jax.jit(dataset.preprocessing.normalise)(pixels_of(dataset.train) / 255)
    np.testing.assert_allclose(inputs.mean((0, 1, 2)), 0, atol=1e-4)
    np.testing.assert_allclose(inputs.std((0, 1, 2)), [1, 1, 0], atol=1e-4)


def test_given_statistics_hold_only_for_their_own_data(tmp_path):
    given = {"normalise": True, "mean": (0.1, 0.2, 0.3), "std": (0.5,)}

    def mean(source, **settings):
        return open_dataset(source, Options(**given | settings)).preprocessing.mean

    arrays = as_arrays(two_splits((8, 6, 3)))
    np.savez(path := tmp_path / "mine.npz", **arrays)
    copy = arrays | {"class_names": formats.CIFAR10}
    assert mean(arrays) == mean(path, statistics_of=path) == given["mean"]
    assert mean(copy, statistics_of="tfds:cifar10") == mean(arrays, mean=())
    assert mean(arrays, statistics_of="tfds:cifar10") == mean(arrays, mean=()) != given["mean"]
    assert mean(arrays, normalise=False, statistics_of="tfds:cifar10") == (0,)
    with refused("--config.data.mean", "--config.data.normalise"):
        mean(arrays, normalise=False)
    with refused("--config.data.mean", "3 numbers"):
        mean(UNEVEN)


def test_preprocessing_survives_json():
    options = Options(normalise=True, canvas=12, crop_fraction=0.9)
    preprocessing = open_dataset(UNEVEN, options).preprocessing
    restored = Preprocessing(**json.loads(json.dumps(dataclasses.asdict(preprocessing))))
    assert {restored} == {preprocessing}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("source", None),
        ("validation_fraction", 1),
        ("test_fraction", 0),
        ("split_seed", -1),
        ("per_class", 1.5),
        ("class_names", ("a", "a")),
        ("image_size", 0),
        ("image_size", (8, 8, 3)),
        ("image_size", "32x32"),
        ("image_size", 10**5),
        ("channels", 2),
        ("crop_fraction", 1.1),
        ("normalise", "no"),
        ("mean", (float("nan"),)),
        ("std", (0,)),
        ("flip", 2),
        ("rotation", -5),
        ("stream", "auto"),
        ("workers", None),
    ],
)
def test_a_bad_option_is_named(key, value):
    with refused(f"--config.data.{key} must be", repr(value)):
        Options(**{key: value})


def test_only_keys_that_describe_data_may_differ_in_evaluation():
    options = Options(layout="NCHW", pixel_range=(0, 9), class_column="kind", flip=0.5)
    assert options.for_evaluation(layout="NHWC") == Options(
        layout="NHWC", class_column="kind", flip=0.5
    )
    with refused("data.pixelrange", "'pixel_range'"):
        options.for_evaluation(pixelrange=(0, 1))
    with refused("data.flip"):
        options.for_evaluation(flip=0)


def test_class_names_that_cannot_apply_are_refused():
    images, labels = examples(30)
    for y, names in ((labels, ("ant", "bee")), (np.array(list("xyz"))[labels], tuple("abc"))):
        with refused("--config.data.class_names"):
            open_dataset({"x": images, "y": y}, Options(class_names=names))
