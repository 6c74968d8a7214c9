"""Arrays and .npz files as people save them."""

import io
import zipfile

import numpy as np
import pytest

from hyperjax.data import Options, open_dataset, open_evaluation, read_images
from tests.data.formats import as_arrays, examples, two_splits
from tests.data.refusals import refused

WHOLE = Options(validation_fraction=0)
NAMES = np.array(["ant", "bee", "chaton éveillé"])
SPLITS = two_splits((8, 6, 3), classes=3, train=12, test=6)


@pytest.fixture
def opened(tmp_path):
    def save_and_open(arrays):
        np.savez(tmp_path / "my data.npz", **arrays)
        return open_dataset(tmp_path / "my data.npz", WHOLE)

    return save_and_open


def changed(images=np.asarray, labels=np.asarray):
    return as_arrays({split: (images(x), labels(y)) for split, (x, y) in SPLITS.items()})


def assert_is_clean(dataset):
    for split, (images, labels) in SPLITS.items():
        np.testing.assert_array_equal(getattr(dataset, split).images, images, strict=True)
        np.testing.assert_array_equal(getattr(dataset, split).labels, np.int32(labels), strict=True)


IMAGE_FORMS = {
    "clean": lambda x: x,
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "column-major": np.asfortranarray,
    "float64 in 0 to 1": lambda x: x / 255,
    "float16 in 0 to 1": lambda x: np.float16(x / 255),
    "channels-first float32": lambda x: np.float32(x / 255).transpose(0, 3, 1, 2),
    "float in 0 to 255": np.float32,
    "resampled float in 0 to 255": lambda x: x + 0.25,
    "int64": np.int64,
    "16 bits": lambda x: np.uint16(x) * 257,
    "big-endian 16 bits": lambda x: (np.uint16(x) * 257).astype(">u2"),
}
LABEL_FORMS = {
    "one-hot": lambda y: np.eye(3)[y],
    "boolean one-hot": lambda y: np.eye(3, dtype=bool)[y],
    "column": lambda y: y[:, None],
    "row": lambda y: y[None],
    "floats": np.float32,
    "from 1": lambda y: y + 1,
    "strings": lambda y: NAMES[y],
    "column of strings": lambda y: NAMES[y, None],
    "bytes": lambda y: np.char.encode(NAMES[y], "utf-8"),
}


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_images_of_any_form_equal_clean_ones(opened, form):
    assert_is_clean(opened(changed(images=IMAGE_FORMS[form])))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("form", LABEL_FORMS)
def test_labels_of_any_form_equal_clean_ones(opened, form, listed):
    dataset = opened(changed(labels=LABEL_FORMS[form]) | ({"class_names": NAMES} if listed else {}))
    assert_is_clean(dataset)
    if listed or "strings" in form:
        assert dataset.class_names == tuple(NAMES)


@pytest.mark.parametrize("shape", [(8, 6), (8, 6, 1), (1, 8, 6)])
def test_grey_images_get_one_channel(shape):
    images, labels = examples(12, (8, 6))
    dataset = open_dataset(as_arrays({s: (images.reshape(-1, *shape), labels) for s in SPLITS}))
    np.testing.assert_array_equal(dataset.test.images, images[..., None])


def test_other_channel_counts_are_kept_and_resized():
    images = np.broadcast_to(np.uint8([10, 20, 30, 40, 50]), (12, 16, 16, 5))
    dataset = open_dataset({"x": images, "y": np.arange(12) % 2}, Options(image_size=8))
    np.testing.assert_array_equal(dataset.train.images[0], images[0, :8, :8])


@pytest.mark.parametrize(
    "keys",
    [
        ("X_train", "Y_train", "X_test", "Y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
        ("images", "labels", "test_x", "test_y"),
    ],
)
def test_usual_keys_are_understood_and_others_refused(opened, keys):
    arrays = dict(zip(keys, changed().values(), strict=True))
    assert_is_clean(opened(arrays))
    with refused("'train_ids', 'notes'"):
        opened(arrays | {"train_ids": np.arange(2), "notes": np.array([{}])})


def test_lists_and_object_arrays_work_in_memory():
    assert_is_clean(open_dataset(changed(list, lambda y: NAMES.astype(object)[y]), WHOLE))


def test_a_validation_split_is_used():
    dataset = open_dataset(changed() | as_arrays({"val": examples(3, seed=2)}))
    assert_is_clean(dataset)
    np.testing.assert_array_equal(dataset.validation.images, examples(3, seed=2)[0])


def test_numbers_name_their_classes_in_numeric_order(opened):
    dataset = opened(changed(labels=lambda y: np.array([-1, 2, 10])[y]))
    assert dataset.class_names == ("-1", "2", "10")
    assert_is_clean(dataset)


def test_labels_that_could_start_at_0_or_1_are_called_ambiguous(opened):
    with refused("ambiguous whether the labels", "--config.data.first_label"):
        opened(changed(labels=lambda y: y + 1) | {"class_names": list("abcde")})


@pytest.mark.parametrize("first", [0, 1])
def test_the_key_says_where_labels_start(first, caplog):
    images, labels = examples(12)
    arrays, options = {"x": images, "y": labels + 1}, Options(first_label=first)
    geometry = open_dataset(arrays).preprocessing
    for given in (arrays, arrays | {"class_names": list("abcde")}):
        found = open_evaluation(given, "abcde", geometry, options).labels
        np.testing.assert_array_equal(found, labels + 1 - first)
    assert "ambiguous" not in caplog.text
    marked = {"x": images, "y": [-1, *labels[1:] + 1], "class_names": list("abcde")}
    found = open_evaluation(marked, "abcde", geometry, options).labels
    np.testing.assert_array_equal(found, labels[1:] + 1 - first)


def test_labels_that_contradict_that_key_are_refused():
    with refused("from 1 to 3", "Count the labels from 0"):
        arrays = changed(labels=lambda y: y + 1) | {"class_names": NAMES}
        open_dataset(arrays, Options(first_label=0))


@pytest.mark.parametrize(
    ("layout", "shape", "axes"),
    [
        ("NHWC", (9, 9, 12), (0, 1, 2, 3)),
        ("NHWC", (1, 128, 4), (0, 1, 2, 3)),
        ("NHWC", (3, 5, 3), (0, 1, 2, 3)),
        ("NHWC", (18, 19, 20), (0, 1, 2, 3)),
        ("NCHW", (128, 4, 1), (0, 3, 1, 2)),
        ("NCHW", (9, 9, 12), (0, 3, 1, 2)),
        ("NHW", (7, 3, 1), (0, 1, 2, 3)),
        ("NWH", (7, 5, 1), (0, 2, 1, 3)),
    ],
)
def test_the_layout_key_says_what_the_axes_are(layout, shape, axes, caplog):
    clean, labels = examples(12, shape)
    given = clean.transpose(axes)
    given = given.squeeze() if len(layout) == 3 else given
    options = Options(layout=layout)
    dataset = open_dataset(as_arrays(dict.fromkeys(SPLITS, (given, labels))), options)
    scored = open_evaluation({"x": given, "y": labels}, "012", dataset.preprocessing, options)
    predicted = [read_images(x, dataset.preprocessing) for x in (given, list(given), clean)]
    for images in (dataset.test.images, scored.images, *predicted):
        np.testing.assert_array_equal(images, clean, strict=True)
    assert not caplog.text


@pytest.mark.parametrize(
    "shape",
    [(9, 9, 12), (12, 9, 9), (1, 128, 4), (1, 128, 6), (2, 64, 3), (8, 6, 16), (20, 20, 30)],
)
def test_a_shape_that_fits_two_layouts_is_refused(shape):
    with refused("x in", shape, "--config.data.layout"):
        open_dataset(dict(zip("xy", examples(12, shape), strict=True)))


@pytest.mark.parametrize(
    ("shape", "read_as"),
    [((2, 8, 8), (8, 8, 2)), ((9, 9, 6), (9, 9, 6)), ((3, 32, 32), (32, 32, 3))],
)
def test_channels_are_the_shorter_axis_of_a_square_image(shape, read_as, caplog):
    dataset = open_dataset(dict(zip("xy", examples(12, shape), strict=True)))
    assert dataset.preprocessing.shape == read_as
    assert "layout" not in caplog.text


@pytest.mark.parametrize(("bands", "channels"), [(4, 3), (4, 1), (2, 1), (2, 3)])
def test_a_band_is_alpha_only_if_the_user_says_so(bands, channels):
    images, labels = examples(12, (8, 6, bands))
    images[..., -1] = 0
    arrays = {"x": images, "y": labels}
    with refused(f"{bands} channels", "--config.data.alpha"):  # As init_from sets the keys.
        open_dataset(arrays, Options(channels=channels, alpha=False))
    dataset = open_dataset(arrays, Options(channels=channels))
    assert (dataset.train.images == 255).all()
    with refused(f"{bands} channels", "--config.data.alpha"):
        open_evaluation(arrays, "012", dataset.preprocessing)
    scored = open_evaluation(arrays, "012", dataset.preprocessing, Options(alpha=True))
    assert (scored.images == 255).all()
    for given in (images, list(images)):
        with refused(f"{bands} channels", "--config.data.alpha"):
            read_images(given, dataset.preprocessing)
        for options in (Options(alpha=True), Options(channels=channels)):
            assert (read_images(given, dataset.preprocessing, options) == 255).all()


def test_a_layout_must_suit_the_array():
    with refused("x_train", "--config.data.layout=NHW names 3 axes"):
        open_dataset(changed(), Options(layout="NHW"))
    with refused("--config.data.layout must be", "NCHW"):
        Options(layout="CHW")


def with_unlabelled(labels, marker):
    """The clean arrays, and in each split three more images that have ``marker`` for a label."""
    return changed(lambda x: np.concatenate([x, x[:3]]), lambda y: [*labels(y), *[marker] * 3])


@pytest.mark.parametrize(
    ("labels", "marker", "name"),
    [
        (list, -1, "-1"),
        (lambda y: y + 1, -100, "-100"),
        (np.float32, -1.0, "-1"),
        (NAMES.take, "", ""),
        (NAMES.take, " ", ""),
    ],
)
def test_a_mark_for_no_label_is_not_a_class(opened, labels, marker, name):
    arrays = with_unlabelled(labels, marker)
    with refused(repr(name), "--config.data.exclude_classes"):
        opened(arrays)
    assert_is_clean(open_dataset(arrays, Options(validation_fraction=0, exclude_classes=name)))


@pytest.mark.parametrize("marker", [float("nan"), "None", "<NA>", -1])
def test_a_name_that_looks_like_a_missing_one_is_refused(opened, marker):
    arrays = with_unlabelled(NAMES.take, marker)
    with refused(f"exclude_classes=\"('{marker}',)", "exact_labels"):
        opened(arrays)
    assert_is_clean(
        open_dataset(arrays, Options(validation_fraction=0, exclude_classes=str(marker)))
    )


def test_a_list_of_classes_settles_what_minus_one_is(opened, caplog):
    assert_is_clean(opened(with_unlabelled(list, -1) | {"class_names": NAMES}))
    assert "the label -1" in caplog.text
    options = Options(validation_fraction=0, class_names=("bad", "fair", "good"))
    assert_is_clean(open_dataset(changed(labels=lambda y: y - 1), options))


def test_signed_labels_are_classes(opened, caplog):
    assert opened(changed(labels=lambda y: y % 2 * 2 - 1)).class_names == ("-1", "1")
    assert opened(changed(labels=lambda y: y - 2)).class_names == ("-2", "-1", "0")
    assert not caplog.text


def test_scoring_needs_a_one_hot_column_for_each_class():
    images, labels = SPLITS["test"]
    preprocessing = open_dataset(changed()).preprocessing
    with refused("3 columns", "4 classes"):
        open_evaluation({"x": images, "y": np.eye(3)[labels]}, "0123", preprocessing)


def with_nan(images):
    images = images / 255
    images[4, 1, 2, 0] = np.nan
    return images


FAULTS = {
    "unequal counts": (changed(labels=lambda y: y[1:]), "x_train has 12", "y_train has 11"),
    "NaN pixels": (changed(with_nan), "x_train", "NaN", "[4, 1, 2, 0]"),
    "standardised": (changed(lambda x: (x - 128.0) / 64), "x_train", "ambiguous"),
    "scaled to 2": (changed(lambda x: x / 128), "x_train", "ambiguous"),
    "over 255": (changed(lambda x: np.int32(x) * 4), "x_train", "ambiguous"),
    "complex pixels": (changed(np.complex64), "x_train", "complex64"),
    "flat": (changed(lambda x: x.reshape(len(x), -1)), "(12, 144)", "Reshape"),
    "channel axis": (changed(lambda x: x[:, :3]), "ambiguous which axis"),
    "no images": (changed(lambda x: x[:0], lambda y: y[:0]), "x_train", "empty"),
    "soft labels": (changed(labels=lambda y: np.eye(3)[y] * 0.7 + 0.1), "y_train", "not one-hot"),
    "fewer columns": (
        changed(labels=lambda y: np.eye(3)[y]) | {"y_test": np.eye(2)[np.arange(6) % 2]},
        "y_train has 3, y_test has 2",
    ),
    "fewer columns than names": (
        changed(labels=lambda y: np.eye(3)[y]) | {"class_names": list("abcd")},
        "class_names has 4",
    ),
    "fractions": (changed(labels=lambda y: y / 2), "y_train", "whole numbers"),
    "NaN labels": (changed(labels=lambda y: y * np.nan), "y_train", "whole numbers"),
    "one class": (changed(labels=np.zeros_like), "fewer than two classes"),
    "names and numbers": (changed() | {"y_test": NAMES[SPLITS["test"][1]]}, "by name"),
    "too few names": (changed() | {"class_names": ["a", "b"]}, "0 to 2", "2 class_names"),
    "repeated names": (changed() | {"class_names": ["a", "b", "a"]}, "repeats a"),
    "unlisted": (changed(labels=lambda y: NAMES[y]) | {"class_names": ["ant", "b"]}, "bee"),
    "untrained class": (changed() | {"y_test": np.arange(6)}, "no training images", "'3'"),
    "no labels": ({"x_train": SPLITS["train"][0]}, "x_train", "y_train"),
    "unnamed": ({"arr_0": np.ones(3), "arr_1": np.ones(3)}, "arr_0", "x and y"),
    "two candidates": (changed() | {"train_images": np.ones(3)}, "ambiguous", "train_images"),
    "no training": (as_arrays({"val": examples(6), "test": examples(6)}), "no training split"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_named(opened, fault):
    arrays, *phrases = FAULTS[fault]
    with refused("my data.npz", *phrases):
        opened(arrays)


def test_ragged_images_are_refused():
    with refused("x in the arrays", "one size"):
        open_dataset({"x": [np.ones((8, 8)), np.ones((9, 9))], "y": [0, 1]})


def test_nothing_is_unpickled(opened, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    with refused("y_train", "pickled"):
        opened(changed() | {"y_train": np.array([Marker()] * 12)})
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_cut_off_file_is_named(tmp_path, kept):
    np.savez_compressed(path := tmp_path / "cut.npz", **changed())
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with refused(path, "Copy or download it again"):
        open_dataset(path)


@pytest.mark.parametrize(("count", "cause"), [(10**10, "limit is 64 GiB"), (10**7, "cut off")])
def test_a_declared_size_is_checked_before_it_is_allocated(tmp_path, count, cause):
    header = io.BytesIO()
    declared = {"descr": "|u1", "fortran_order": False, "shape": (count, 28, 28)}
    np.lib.format.write_array_header_1_0(header, declared)
    np.savez(path := tmp_path / "huge.npz", y=np.arange(4))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    with refused("x in", path, cause):
        open_dataset(path)


def test_the_sample_is_balanced_fashion_mnist():
    dataset = open_dataset("sample", WHOLE)
    assert np.bincount(dataset.train.labels).tolist() == [600] * 10
    assert np.bincount(dataset.test.labels).tolist() == [100] * 10
    assert dataset.class_names[dataset.train.labels[0]] == "Ankle boot"
    assert dataset.train.images.mean() / 255 == pytest.approx(0.286, abs=0.005)


def test_a_lack_of_memory_is_not_blamed_on_the_file(opened, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr(np.lib.format, "read_array", exhausted)
    with pytest.raises(MemoryError):
        opened(as_arrays(SPLITS))
