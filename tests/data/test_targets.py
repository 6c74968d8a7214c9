"""Several labels, values, masks and target images, from arrays and from tables."""

import jax
import numpy as np
import pytest
from PIL import Image

from hyperjax import data
from hyperjax.data import Options, Targets
from tests.data.refusals import refused

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(20, 6, 8, 3), dtype=np.uint8)
TARGETS = {
    "classification": np.array(["cat", "dog"] * 10),
    "multilabel": np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 0, 0]] * 5),
    "regression": RANDOM.normal(50, 9, 20),
    "segmentation": RANDOM.integers(3, size=(20, 6, 8)),
    "reconstruction": 255 - IMAGES,
}


def opened(source, kind, **keys):
    return data.open_dataset(source, Options(**keys), targets=Targets(kind))


def whole(source, kind, **keys):
    """The data set, and every example of it in the source's order."""
    dataset = opened(source, kind, **keys)
    known = dataset.class_names, dataset.preprocessing, Options(**keys), dataset.targets
    return dataset, data.open_evaluation(source, *known)


@pytest.fixture
def table(tmp_path):
    """Writes a table of the images, with cells that repeat, under the given headings."""

    def write(**columns):
        lines = [",".join(["file", *columns])]
        for index, image in enumerate(IMAGES):
            Image.fromarray(image).save(tmp_path / f"{index:02}.png")
            cells = (f'"{column[index % len(column)]}"' for column in columns.values())
            lines.append(",".join([f"{index:02}.png", *cells]))
        (tmp_path / "table.csv").write_text("\n".join(lines))
        return tmp_path / "table.csv"

    return write


def saved(folder, pictures, suffix="png"):
    names = [f"target{index}.{suffix}" for index in range(len(pictures))]
    for name, picture in zip(names, pictures, strict=True):
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
            folder / name
        )
    return names


# Whole numbers are values too, and an autoencoder leaves labels aside.
_ALSO_FIT = {
    ("multilabel", "regression"),
    ("classification", "reconstruction"),
    ("segmentation", "reconstruction"),
}


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("suited", TARGETS)
def test_arrays_that_do_not_fit_a_task_are_told_of_the_one_that_they_do(suited, task):
    arrays = {"x": IMAGES, "y": TARGETS[suited]}
    if suited == task or (suited, task) in _ALSO_FIT:
        assert opened(arrays, task, pixel_range=(0, 255)).targets.kind == task
    else:
        with refused(f"--config.task={suited}"):
            opened(arrays, task)


@pytest.mark.parametrize(
    ("columns", "task", "suited"),
    [
        ({"label": ["a|b", "a", "b"]}, "classification", "multilabel"),
        ({"a": [1, 0], "b": [1, 1, 0]}, "classification", "multilabel"),
        ({"label": [0.5, 1.25]}, "classification", "regression"),
        ({"angle": np.arange(20) / 7}, "classification", "regression"),
        ({"mask": ["00.png"]}, "classification", "segmentation"),
        ({"label": [0.5, 1.25]}, "multilabel", "regression"),
        ({"label": ["cat", "dog"]}, "regression", "classification"),
        ({"label": ["cat", "dog"]}, "segmentation", "classification"),
        ({"clean": ["00.png"]}, "regression", "reconstruction"),
        ({"mask": ["00.png"]}, "reconstruction", "segmentation"),
    ],
)
def test_so_are_tables(table, columns, task, suited):
    with refused(f"--config.task={suited}"):
        opened(table(**columns), task)


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation"])
def test_so_is_a_source_of_classes(task):
    with refused("--config.task=classification"):
        opened("sample", task)


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": ["a|b", "", "c|b", "a"]},
        {"tags": ["a; b", "", "b; c", "a"]},
        {"label": ["a,b", "", "b,c,", "a"]},
        {"labels": ["['a', 'b']", "[]", "['b', 'c']", "['a']"]},
        {"labels": ["a b", "", "b c", "a"], "label_separator": " "},
        {"a": [1, 0, 0, 1], "b": ["True", "False", "yes", ""], "c": [0.0, 0.0, 1.0, 0.0]},
    ],
)
def test_several_labels_in_a_cell_or_in_columns(table, columns):
    keys = {"label_separator": columns.pop("label_separator", "")}
    dataset, split = whole(table(**columns), "multilabel", **keys)
    assert dataset.class_names == ("a", "b", "c")
    np.testing.assert_array_equal(split.targets, TARGETS["multilabel"])


def test_lists_of_labels_are_matched_to_a_models_classes_by_name():
    dataset, split = whole(
        {"x": IMAGES, "y": [["a", "b"], [], ["c", "b"], ["a"]] * 5}, "multilabel"
    )
    np.testing.assert_array_equal(split.targets, TARGETS["multilabel"])
    known = "cba", dataset.preprocessing, Options(), dataset.targets
    assert data.open_evaluation({"x": IMAGES[:1], "y": [["a"]]}, *known).targets.tolist() == [
        [0, 0, 1]
    ]
    with refused("'z'"):
        data.open_evaluation({"x": IMAGES[:1], "y": [["z"]]}, *known)


def test_spaces_part_labels_only_where_that_is_plain(table):
    assert opened(table(labels=["a b", "a", "b"]), "multilabel").class_names == ("a", "b")
    assert opened(table(labels=["big cat|dog", "dog"]), "multilabel").class_names == (
        "big cat",
        "dog",
    )
    with refused("label_separator"):
        opened(table(labels=["big cat", "dog"]), "multilabel")
    with refused("'Cat'", "'cat'"):
        opened(table(labels=["cat|dog", "Cat"]), "multilabel")


def test_values_are_standardised_by_the_training_split_alone(table):
    path = table(id=range(20), x=TARGETS["regression"], y=["-1e3", "2", ".5"])
    with refused("--config.data.target_column=id,x,y"):
        opened(path, "regression")
    dataset, split = whole(path, "regression", target_column="y, x")
    assert dataset.class_names == ("y", "x")
    expected = np.stack([np.resize([-1e3, 2, 0.5], 20), TARGETS["regression"]], 1)
    np.testing.assert_allclose(split.targets, expected, rtol=1e-6)
    np.testing.assert_allclose(dataset.targets.offset, dataset.train.targets.mean(0), rtol=1e-5)
    np.testing.assert_allclose(dataset.targets.scale, dataset.train.targets.std(0), rtol=1e-5)


@pytest.mark.parametrize("cell", ["", "nan", "1,5", "1e999", "3 kg"])
def test_a_cell_that_is_no_number_is_named(table, cell):
    with refused("line 3", repr(cell)):
        opened(table(angle=[1.5, cell, 2]), "regression")


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_a_mask_file_gives_its_values_and_not_its_colours(table, tmp_path, mode):
    masks = np.uint8(TARGETS["segmentation"] * 7)
    pictures = [Image.fromarray(mask).convert(mode) for mask in masks]
    if mode == "P":
        for picture in pictures:
            picture.putpalette(RANDOM.integers(256, size=768).tolist())
    dataset, split = whole(table(mask=saved(tmp_path, pictures)), "segmentation")
    assert dataset.targets.mask_values == (0, 7, 14)
    np.testing.assert_array_equal(split.paired.images[..., 0], TARGETS["segmentation"] + 1)


def test_mask_files_that_cannot_be_trusted_are_refused(table, tmp_path):
    masks = np.uint8(TARGETS["segmentation"])
    with refused("JPEG"):
        opened(table(mask=saved(tmp_path, masks, "jpg")), "segmentation")
    with refused("colours"):
        opened(table(mask=saved(tmp_path, IMAGES)), "segmentation")
    with refused("6×8", "3×8"):
        opened(table(mask=saved(tmp_path, masks[:, :3])), "segmentation")
    path = table(mask=saved(tmp_path, masks))
    (tmp_path / "target3.png").unlink()
    with refused("target3.png"):
        opened(path, "segmentation")
    assert len(whole(path, "segmentation", skip_corrupt=True)[1].paired.images) == 19


@pytest.mark.parametrize("marker", [255, -1])
def test_a_usual_marker_is_never_taken_for_a_class_unasked(marker):
    masks = np.where(TARGETS["segmentation"] == 2, marker, TARGETS["segmentation"])
    with refused(f"ignore_index={marker}"):
        opened({"x": IMAGES, "y": masks}, "segmentation")
    dataset, split = whole({"x": IMAGES, "y": masks}, "segmentation", ignore_index=marker)
    assert dataset.class_names == ("0", "1")
    np.testing.assert_array_equal(split.paired.images[..., 0], (TARGETS["segmentation"] + 1) % 3)
    assert opened({"x": IMAGES, "y": 255 * (masks == 1)}, "segmentation").class_names == (
        "0",
        "255",
    )


GEOMETRIES = [
    {"image_size": (24, 24)},
    {"image_size": 12, "crop_fraction": 0.5},
    {"canvas": 40},
    {"image_size": 20, "resized_crop": True},
    {"image_size": 20, "resized_crop": True, "stream": True},
    {"flip": 0.5, "pad_crop": 3},
    {"rotation": 40, "squeeze": 0.3, "amounts": "normal"},
]


@pytest.mark.parametrize("keys", GEOMETRIES, ids=str)
@pytest.mark.parametrize("kind", ["segmentation", "reconstruction"])
def test_targets_follow_their_images(kind, keys):
    """Each image is a picture of its own mask, so the two must still agree."""
    masks = np.kron(np.random.default_rng(0).integers(2, size=(20, 3, 4)), np.ones((8, 8), int))
    images, options, are_masks = (
        np.uint8(100 + 150 * masks),
        Options(**keys),
        kind == "segmentation",
    )
    train = opened({"x": images, "y": 5 * masks if are_masks else images}, kind, **keys).train
    rows, random = np.arange(len(train))[None], jax.random.split(jax.random.key(0), len(train))
    (x,), (y,) = train.batches(rows, seed=3), train.target_batches(rows, seed=3)
    x = np.asarray(jax.jit(lambda: data.augment(random, np.float32(x), options))())
    y = np.asarray(jax.jit(lambda: data.augment_targets(random, y, options, are_masks))())
    if are_masks:
        assert set(np.unique(y)) <= {0, 1, 2}
        is_pure = np.isin(x.round(2), (0, 100, 250))  # The others are blends, at an edge.
        assert is_pure.mean() > 0.5
        assert np.mean((np.array([0, 100, 250])[y] == x.round(2))[is_pure]) > 0.999
    else:
        np.testing.assert_array_equal(x, y)


def test_erasing_leaves_the_targets_whole():
    random = jax.random.split(jax.random.key(0), len(IMAGES))
    np.testing.assert_array_equal(
        data.augment_targets(random, IMAGES, Options(erase=3), False), IMAGES
    )


def test_pairs_may_differ_in_channels_and_in_scale(table, tmp_path):
    dataset, split = whole({"x": IMAGES[..., 0], "y": IMAGES / 255}, "reconstruction")
    assert (len(dataset.class_names), dataset.targets.scale) == (3, (1.0,))
    np.testing.assert_array_equal(split.paired.images, IMAGES)
    saved(tmp_path, 255 - IMAGES)
    keys = {"target_column": "id", "target_pattern": "target{}.png"}
    _, split = whole(table(id=range(20)), "reconstruction", **keys)
    np.testing.assert_array_equal(split.paired.images, 255 - split.images)


def test_an_autoencoder_takes_any_images(table, tmp_path):
    for source in ({"x": IMAGES}, table(), tmp_path):
        dataset, split = whole(source, "reconstruction")
        assert dataset.targets.are_inputs
        np.testing.assert_array_equal(split.images, IMAGES)
    assert len(opened("sample", "reconstruction", exclude_classes=("Bag",)).test) == 900


def test_an_unknown_key_is_refused_unless_a_run_has_begun_with_it():
    arrays = {"x": IMAGES, "y": TARGETS["classification"]}
    geometry = data.open_dataset(arrays).preprocessing
    with refused("'speakers'", "groups"):
        data.open_dataset(arrays | {"speakers": np.arange(20)})
    with refused("'x_tset'"):
        data.open_evaluation(arrays | {"x_tset": IMAGES}, ["cat", "dog"], geometry)
    assert len(data.open_dataset(arrays | {"ids": np.arange(20)}, preprocessing=geometry).test) == 4


@pytest.mark.parametrize(
    "keys", [{"per_class": 2}, {"ignore_index": 0}, {"exclude_classes": ("0",)}]
)
def test_a_key_of_another_task_is_refused(keys):
    with refused(*keys, "regression"):
        opened({"x": IMAGES, "y": TARGETS["regression"]}, "regression", **keys)
