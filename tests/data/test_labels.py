"""Labels become the same classes, or meet the same refusal, in every kind of source."""

import numpy as np
import pytest

from hyperjax.data import Options, open_dataset
from tests.data.formats import examples, pairs, write_image
from tests.data.refusals import refused

IMAGES = examples(24)[0]


def as_arrays(folder, labels):
    return {"x": IMAGES, "y": labels}


def as_folders(folder, labels):
    for index, label in enumerate(labels):
        write_image(folder / label / f"{index}.png", IMAGES[index])
    return folder


def as_table(folder, labels):
    files = [write_image(folder / f"{index}.png", image) for index, image in enumerate(IMAGES)]
    rows = [f'{file.name},"{label}"' for file, label in zip(files, labels, strict=True)]
    (folder / "labels.csv").write_text("\n".join(["file,class", *rows]), "utf-8")
    return folder / "labels.csv"


@pytest.fixture(params=[as_arrays, as_folders, as_table])
def source(request, tmp_path):
    return lambda labels: request.param(tmp_path, np.resize(labels, len(IMAGES)).tolist())


def test_spaces_around_a_label_do_not_count(source):
    dataset = open_dataset(source(["cat", "dog", "cat ", " dog", "cat\xa0", "dog"]))
    assert dataset.class_names == ("cat", "dog")
    splits = dataset.train, dataset.validation, dataset.test
    found = sorted(pair for split in splits for pair in pairs(split.images, split.labels))
    assert found == pairs(IMAGES, np.arange(24) % 2)


@pytest.mark.parametrize(
    ("labels", "phrase"),
    [
        (["cat", "dog", "Cat"], "both 'Cat' and 'cat'"),
        (["cat", "dog", "cat\u200b"], "both 'cat' and 'cat\\u200b'"),
        (["big cat", "dog", "big_cat"], "both 'big cat' and 'big_cat'"),
        (["1", "2", "01"], "both '01' and '1'"),
        (["dent", "rust", "dent|crack"], "several classes"),
        (["dent", "rust", "dent; crack"], "several classes"),
        (["dent", "rust", "dent rust"], "several classes"),
        (["a dent", "rust", "a dent, rust"], "several classes"),
        (["['dent']", "['rust']", "['dent', 'rust']"], "several classes"),
        (["1", "2", "3 17"], "several classes"),
        (["dent", "rust", "dent\ncrack"], "several classes"),
        (["cat", "dog", "**cat**"], "both '**cat**' and 'cat'"),
        (["1", "2", "#VALUE!"], "exclude_classes"),
        (["0.25", "0.5", "1"], "fraction"),
        (["0,25", "0,5", "1"], "fraction"),
        (["10%", "20%"], "fraction"),
        (["cat", "dog", "None"], "exclude_classes"),
        (["0", "1", "2", "-1"], "exclude_classes"),
        (["1", "2"] * 11 + ["1", "two"], "'two'"),
    ],
)
def test_a_label_that_may_be_no_class_is_refused_until_a_key_says_it_is(source, labels, phrase):
    with refused(phrase, "--config.data.exact_labels"):
        open_dataset(source(labels))
    assert set(open_dataset(source(labels), Options(exact_labels=True)).class_names) == set(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["maillot", "maillot, tank suit", "tench, Tinca tinca"],
        ["red car", "red bus", "blue car", "car"],
        ["0", "1", "2", "blank"],
        ["0-10", "10-20", "v1.5"],
        ["A+", "A-", "B+"],
    ],
)
def test_ordinary_names_are_classes(source, labels):
    assert set(open_dataset(source(labels)).class_names) == set(labels)
