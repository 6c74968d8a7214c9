"""Layouts of class folders, junk, corrupt files and the cache."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from hyperjax.data import Options, open_dataset
from tests.data.formats import examples, pairs, pixels_of, write_folder, write_image
from tests.data.refusals import refused

WHOLE = Options(validation_fraction=0)
TRAIN, VALIDATION, TEST = examples(15), examples(3, seed=1), examples(6, seed=2)


@pytest.fixture
def root(tmp_path):
    write_folder(tmp_path / "pets" / "train", *TRAIN)
    write_folder(tmp_path / "pets" / "test", *TEST)
    return tmp_path / "pets"


def held(*splits):
    return sorted(pair for split in splits for pair in pairs(pixels_of(split), split.labels))


def assert_is_clean(dataset):
    assert dataset.class_names == ("ant", "bee", "cat")
    assert (held(dataset.train), held(dataset.test)) == (pairs(*TRAIN), pairs(*TEST))


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("unpacked/train", "unpacked/valid", "unpacked/test"),
        ("seg_train/seg_train", "seg_val", "seg_test/seg_test"),
        ("TrainSet", "ValSet", "TestSet"),
        ("trainset", "devset", "TESTSET"),
        ("trainingData", "validationData", "testingData"),
        ("PetsTrain", "PetsVal", "PetsTest"),
        ("train_images", "val images", "testimgs"),
    ],
)
def test_split_folders(tmp_path, names):
    for name, split in zip(names, (TRAIN, VALIDATION, TEST), strict=True):
        write_folder(tmp_path / name, *split)
    dataset = open_dataset(tmp_path)
    assert_is_clean(dataset)
    assert held(dataset.validation) == pairs(*VALIDATION)


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "car", "train"),
        ("freight train", "test tube", "valid ticket"),
        ("FreightTrain", "TestTube", "ValidTicket"),
        ("contest", "trainer", "value"),
        ("test_negative", "test_positive", "test_void"),
        ("2", "10", "11"),
        ("big dog", "γάτα", "猫"),
        ("ant/2023", "bee/2023", "cat/2024/june"),
    ],
)
def test_class_folders_with_no_splits(tmp_path, names, caplog):
    dataset = open_dataset(write_folder(tmp_path, *TRAIN, names), WHOLE)
    assert dataset.class_names == tuple(name.partition("/")[0] for name in names)
    assert held(dataset.train, dataset.test) == pairs(*TRAIN)
    assert "made a seeded, stratified one" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ("test_images", "train_images", "val_images"),
        ("TestSet", "TrainSet", "ValSet"),
        ("seg_pred", "seg_test", "seg_train"),
        ("extra", "test", "train"),
        ("test2017", "train2017", "val2017"),
    ],
)
def test_splits_with_no_class_folders_are_not_classes_unless_a_key_says_so(tmp_path, names):
    write_folder(tmp_path, *TRAIN, names)
    with refused("no classes", "--config.data.folders_are_classes"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, Options(folders_are_classes=True)).class_names == names


@pytest.mark.parametrize(
    ("outer", "inner"),
    [(("学習", "評価"), ("ant", "bee", "cat")), ("ab", ("train", "val", "test"))],
)
def test_folders_that_hold_the_same_subfolders_are_ambiguous(tmp_path, outer, inner):
    for name in outer:
        write_folder(tmp_path / name, *TEST, inner)
    assert open_dataset(tmp_path, Options(folders_are_classes=True)).class_names == tuple(outer)
    with refused("each holds", "--config.data.folders_are_classes"):
        open_dataset(tmp_path)


def test_junk_changes_nothing_and_other_files_are_mentioned(root, caplog):
    for folder in (root, root / "train", root / "train" / "ant"):
        for name in (".DS_Store", "Thumbs.db", "._0000.png", "desktop.ini"):
            (folder / name).write_bytes(b"junk")
        for name in (".ipynb_checkpoints", "__MACOSX"):
            write_image(folder / name / "0000.png", TRAIN[0][0])
    assert_is_clean(open_dataset(root, WHOLE))
    assert not caplog.text
    (root / "train" / "bee" / "photo.heic").write_bytes(b"unknown to Pillow")
    (root / "train" / "empty").mkdir()
    write_image(root / "preview.png", TRAIN[0][0])
    assert_is_clean(open_dataset(root, WHOLE))
    assert "photo.heic" in caplog.text
    assert "preview.png" in caplog.text


def test_a_class_absent_from_the_test_folder_keeps_the_labels(root):
    shutil.rmtree(root / "test" / "ant")
    assert held(open_dataset(root).test) == [pair for pair in pairs(*TEST) if pair[0] != 0]


def test_an_accent_is_one_class_however_it_is_stored(root):
    for split, form in (("train", "NFD"), ("test", "NFC")):
        (root / split / "cat").rename(root / split / unicodedata.normalize(form, "chèvre"))
    assert open_dataset(root).class_names == ("ant", "bee", "chèvre")


def test_linked_folders_are_followed(root, tmp_path):
    (root / "train" / "bee").rename(tmp_path / "elsewhere")
    (root / "train" / "bee").symlink_to(tmp_path / "elsewhere")
    assert_is_clean(open_dataset(root, WHOLE))


def test_asl_as_it_is_published_has_its_unlabelled_test_folder_ignored(tmp_path, caplog):
    write_folder(tmp_path / "asl_alphabet_train" / "asl_alphabet_train", *TRAIN, "ABC")
    write_image(tmp_path / "asl_alphabet_test" / "asl_alphabet_test" / "A_test.jpg", TEST[0][0])
    dataset = open_dataset(tmp_path, WHOLE)
    assert dataset.class_names == ("A", "B", "C")
    assert held(dataset.train, dataset.test) == pairs(*TRAIN)
    assert "has no labels" in caplog.text


def test_mixed_sizes_and_grey_among_colour_take_the_size_of_most(root, caplog):
    wide = np.zeros((16, 36), np.uint8)
    wide[:, 9:27] = 200
    write_image(root / "test" / "cat" / "wide.png", wide)
    test = open_dataset(root).test
    np.testing.assert_array_equal(test.images[-1], np.full((8, 6, 3), 200))
    assert "1 of 22 images are resized and centre-cropped to 8×6" in caplog.text


@pytest.mark.parametrize("odd", [[(18, 120)] * 3, [(18, 120), (400, 30), (5, 5)], [(300, 300)] * 3])
def test_a_few_odd_images_do_not_set_the_size_of_all(tmp_path, odd):
    shapes = [(60 + index, 80 + index) for index in range(21)] + odd
    for index, shape in enumerate(shapes):
        write_image(tmp_path / "train" / "ab"[index % 2] / f"{index}.png", examples(1, shape)[0])
    write_folder(tmp_path / "test", *examples(2, classes=2), "ab")
    height, width, _ = open_dataset(tmp_path, WHOLE).preprocessing.shape
    assert 68 <= height <= 72 and 88 <= width <= 92


def test_layouts_that_cannot_be_read_are_refused(tmp_path):
    with refused("empty"):
        open_dataset("")
    with refused(tmp_path / "absent", "does not exist", "tfds:NAME"):
        open_dataset(tmp_path / "absent")
    with refused(tmp_path, "is empty"):
        open_dataset(tmp_path)
    (tmp_path / "pets.zip").touch()
    with refused(tmp_path, "no images", "pets.zip"):
        open_dataset(tmp_path)
    with refused("pets.zip", "unpack it"):
        open_dataset(tmp_path / "pets.zip")
    write_image(tmp_path / "loose.png", TRAIN[0][0])
    with refused(tmp_path, "a folder for each class"):
        open_dataset(tmp_path)
    with refused("tuple", "mapping"):
        open_dataset(TRAIN)


def test_ambiguous_layouts_are_refused(root):
    (root / "test").rename(root / "bus")
    with refused("ambiguous", root / "train", "bus"):
        open_dataset(root)
    (root / "bus").rename(root / "train_old")
    with refused("ambiguous", "train_old"):
        open_dataset(root)


def test_a_test_class_with_no_training_images_is_refused(root):
    write_image(root / "test" / "dog" / "0.png", TEST[0][0])
    with refused("'dog'", "--config.data.exclude_classes"):
        open_dataset(root)
    assert_is_clean(open_dataset(root, Options(validation_fraction=0, exclude_classes="dog")))


def damage(path, kind):
    write_image(path, examples(1, (64, 64, 3))[0][0], format="PNG" if "png" in kind else "JPEG")
    content = path.read_bytes()
    path.unlink()
    if kind == "broken link":
        path.symlink_to(path.with_name("gone"))
    else:
        path.write_bytes({"empty": b"", "text": b"<html>"}.get(kind, content[:-300]))
    return path


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["cut png", "cut jpeg", "empty", "text", "broken link"])
def test_a_corrupt_image_stops_the_opening_or_is_counted(root, kind, stream, caplog):
    first = damage(root / "train" / "bee" / "bad.jpg", kind)
    damage(root / "train" / "cat" / "worse.jpg", kind)
    for _ in range(2):  # The second time, the cache knows that they were skipped.
        with refused(first, "--config.data.skip_corrupt"):
            open_dataset(root, Options(validation_fraction=0, stream=stream))
        options = Options(validation_fraction=0, stream=stream, skip_corrupt=True)
        assert_is_clean(open_dataset(root, options))
        assert "Skipped 2 corrupt files" in caplog.text
        assert str(first) in caplog.text
        caplog.clear()


def test_a_file_that_breaks_during_a_stream_is_named(root):
    test = open_dataset(root, Options(stream=True)).test
    path = damage(root / "test" / "bee" / "0001.png", "cut png")
    with refused(path):
        pixels_of(test)


def test_small_sets_are_decoded_once(root, monkeypatch):
    open_dataset(root, WHOLE)
    monkeypatch.delattr(Image, "open")
    assert_is_clean(open_dataset(root, WHOLE))


def test_a_changed_file_is_noticed_and_replaces_its_cache(root, home):
    path = write_image(root / "test" / "cat" / "z.bmp", np.full((8, 6, 3), 1, np.uint8))
    open_dataset(root)
    before, entries = path.stat(), set((home / "cache").rglob("*"))
    write_image(path, np.full((8, 6, 3), 2, np.uint8))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (open_dataset(root).test.images[-1] == 2).all()
    assert set((home / "cache").rglob("*")) == entries


def test_a_damaged_or_unwritable_cache_does_no_harm(root, home, monkeypatch, caplog):
    open_dataset(root, WHOLE)
    entries = list((home / "cache").rglob("*.db"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-30])
    assert_is_clean(open_dataset(root, WHOLE))
    monkeypatch.setenv("XDG_CACHE_HOME", str(entries[0]))
    assert_is_clean(open_dataset(root, WHOLE))
    assert "Cannot cache" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_fingerprint_survives_a_copy_and_notices_a_change(root, tmp_path, stream):
    def fingerprint(folder):
        return open_dataset(folder, Options(stream=stream)).test.fingerprint()

    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert fingerprint(copy) == fingerprint(root)
    write_image(copy / "test" / "ant" / "0000.png", np.zeros((8, 6, 3), np.uint8))
    assert fingerprint(copy) != fingerprint(root)
