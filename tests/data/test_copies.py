"""A split that is drawn keeps the copies of an image on one side."""

import numpy as np
import pytest

from hyperjax.data import Options, open_dataset
from tests.data.formats import examples, pixels_of, write_folder


def contents(dataset):
    splits = dataset.train, dataset.validation, dataset.test
    return [{image.tobytes() for image in pixels_of(split)} for split in splits]


def assert_apart(dataset):
    train, validation, test = contents(dataset)
    assert not train & validation and not train & test and not validation & test


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_copies_under_any_labels(seed):
    random = np.random.default_rng(seed)
    images, labels = examples(90, seed=seed)
    rows = random.permutation(np.repeat(np.arange(90), random.integers(1, 4, 90)))
    labels = random.integers(0, 3, len(rows)) if seed % 2 else labels[rows]
    dataset = open_dataset({"x": images[rows], "y": labels}, Options(split_seed=seed))
    assert_apart(dataset)
    assert len(dataset.train) + len(dataset.validation) + len(dataset.test) == len(rows)
    assert 0.15 < len(dataset.test) / len(rows) < 0.25


@pytest.mark.parametrize("stream", [False, True])
def test_copies_in_another_file_format(tmp_path, stream):
    for suffix in (".png", ".bmp"):
        write_folder(tmp_path, *examples(60), suffix=suffix)
    assert_apart(open_dataset(tmp_path, Options(stream=stream)))


def test_a_validation_split_that_is_drawn_beside_a_given_test_split():
    (x, y), (x_test, y_test) = examples(60), examples(9, seed=1)
    twice = {"x_train": np.concatenate([x, x]), "y_train": np.concatenate([y, y])}
    assert_apart(open_dataset(twice | {"x_test": x_test, "y_test": y_test}))
