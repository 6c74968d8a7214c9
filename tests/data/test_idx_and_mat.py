"""The formats of MNIST, SVHN and affNIST."""

import gzip
import struct

import numpy as np
import pytest
import scipy.io

from hyperjax.data import Options, Preprocessing, open_dataset, open_evaluation
from tests.data import formats
from tests.data.refusals import refused

WHOLE = Options(validation_fraction=0)
DIGITS = tuple("0123456789")
GREY, COLOUR = formats.two_splits((28, 20)), formats.two_splits((32, 32, 3))


def assert_holds(split, images, labels):
    np.testing.assert_array_equal(split.images, images.reshape(*images.shape[:3], -1))
    np.testing.assert_array_equal(split.labels, labels)


@pytest.mark.parametrize(
    "spellings",
    [[(".gz", "-")], [("", "-")], [("", ".")], [("", "-"), (".gz", "-")]],
    ids=["gzipped", "plain", "dotted", "both"],
)
@pytest.mark.parametrize("inside", ["", "MNIST/raw"])
def test_idx_folders(tmp_path, spellings, inside):
    for suffix, joiner in spellings:
        formats.write_idx(tmp_path / inside, GREY, suffix, joiner)
    (tmp_path / inside / "._train-images-idx3-ubyte").write_bytes(b"resource fork")
    dataset = open_dataset(tmp_path, WHOLE)
    assert dataset.class_names == DIGITS
    assert_holds(dataset.train, *GREY["train"])
    assert_holds(dataset.test, *GREY["test"])


def test_emnist_is_said_to_be_transposed_and_the_layout_turns_it(tmp_path, caplog):
    stored = {f"emnist-digits-{s}": (x.transpose(0, 2, 1), y) for s, (x, y) in GREY.items()}
    with refused("transposed", "--config.data.layout=NWH"):
        open_dataset(formats.write_idx(tmp_path, stored))
    assert_holds(open_dataset(tmp_path, Options(layout="NWH")).test, *GREY["test"])
    assert not caplog.text


def test_one_idx_file_finds_its_labels(tmp_path):
    path = formats.write_idx(tmp_path, GREY) / "train-images-idx3-ubyte.gz"
    assert_holds(open_evaluation(path, DIGITS, Preprocessing(28, 20, 1)), *GREY["train"])


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("", lambda content: content[:-1], "cut off"),
        ("", lambda content: content[:6], "Copy or download it again"),
        ("", lambda content: b"", "Copy or download it again"),
        ("", lambda content: content + b"\0", "too long"),
        ("", gzip.compress, "end its name in .gz"),
        ("", lambda content: content[:4] + struct.pack(">3I", 2**31, 28, 28), "limit is 64 GiB"),
        (".gz", lambda content: content[:-20], "ended before"),
        (".gz", gzip.decompress, "Not a gzipped file"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, suffix, damage, cause):
    path = formats.write_idx(tmp_path, GREY, suffix) / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with refused(path, cause):
        open_dataset(tmp_path)


def test_idx_files_must_pair_up(tmp_path):
    labels = formats.write_idx(tmp_path, GREY, "") / "train-labels-idx1-ubyte"
    labels.write_bytes(formats.idx_bytes(GREY["train"][1][:39]))
    with refused("train-images-idx3-ubyte has 40", "train-labels-idx1-ubyte has 39"):
        open_dataset(tmp_path)
    labels.unlink()
    with refused("train-images-idx3-ubyte", "no IDX file of labels"):
        open_dataset(tmp_path)


def test_two_idx_sets_in_one_folder_are_ambiguous(tmp_path):
    for name in ("MNIST", "FashionMNIST"):
        formats.write_idx(tmp_path / name, GREY)
    with refused("ambiguous", "FashionMNIST/t10k", " MNIST/t10k"):
        open_dataset(tmp_path)


def test_svhn_folder_reads_ten_as_zero_and_leaves_out_extra(tmp_path):
    formats.write_svhn(tmp_path, COLOUR | {"extra": COLOUR["test"]})
    dataset = open_dataset(tmp_path, WHOLE)
    assert dataset.class_names == DIGITS
    assert_holds(dataset.train, *COLOUR["train"])
    assert_holds(dataset.test, *COLOUR["test"])


def test_one_svhn_file_is_split_for_training_and_whole_for_evaluation(tmp_path):
    path = formats.write_svhn(tmp_path, COLOUR) / "train_32x32.mat"
    dataset = open_dataset(path, WHOLE)
    assert (len(dataset.train), len(dataset.test)) == (30, 10)
    assert_holds(open_evaluation(path, DIGITS, dataset.preprocessing), *COLOUR["train"])


@pytest.mark.parametrize("given", ["", "test_batches"])
def test_affnist_batches_are_joined(tmp_path, given):
    images, labels = formats.examples(20, (40, 40), classes=10)
    formats.write_affnist(tmp_path / "test_batches" / "1.mat", images[:19], labels[:19])
    formats.write_affnist(tmp_path / "test_batches" / "2.mat", images[19:], labels[19:])
    formats.write_affnist(tmp_path / "training_and_validation.mat", images[:5], labels[:5])
    split = open_evaluation(tmp_path / given, DIGITS, Preprocessing(40, 40, 1))
    assert_holds(split, images, labels)


def test_a_matlab_7_3_file_is_told_how_to_be_saved(tmp_path):
    header = b"MATLAB 7.3 MAT-file, HDF5 schema 1.00 .".ljust(124) + b"\0\2IM"
    (path := tmp_path / "train.mat").write_bytes(header.ljust(512, b"\0") + b"\x89HDF\r\n\x1a\n")
    with refused(path, "v7.3", "'-v7'"):
        open_dataset(path)


def test_two_affnist_test_sets_are_ambiguous(tmp_path):
    for name in ("test.mat", "test_batches/1.mat"):
        formats.write_affnist(tmp_path / name, *formats.examples(10, (40, 40), classes=10))
    with refused("ambiguous", "test.mat", "test_batches"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"digits": np.ones((3, 3))}, "holds digits"),
        ({"X": np.ones((8, 8, 3, 5)), "y": np.ones((4, 1))}, "4 labels"),
        ({"X": np.ones((8, 8, 3, 5)), "y": np.full((5, 1), 11)}, "not digits"),
        ({"X": np.full((8, 8, 3, 5), np.nan), "y": np.ones((5, 1))}, "NaN"),
    ],
)
def test_other_mat_files_are_refused(tmp_path, arrays, cause):
    scipy.io.savemat(tmp_path / "other.mat", arrays)
    with refused(tmp_path / "other.mat", cause):
        open_dataset(tmp_path / "other.mat")


@pytest.mark.parametrize("kept", [0, 100, 5000])
def test_a_cut_off_mat_file_is_named(tmp_path, kept):
    path = formats.write_svhn(tmp_path, COLOUR) / "test_32x32.mat"
    path.write_bytes(path.read_bytes()[:kept])
    with refused(path, "Copy or download it again"):
        open_dataset(tmp_path)
