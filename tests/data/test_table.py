"""A table of labels as the source."""

import unicodedata

import numpy as np
import pytest

from hyperjax.data import Options, open_dataset, open_evaluation
from tests.data.formats import examples, write_folder, write_image
from tests.data.refusals import refused

IMAGES, LABELS = examples(12)
NAMES = ("ant", "bee, queen", "émeu")
SPLITS = ["train"] * 6 + ["val"] * 3 + ["test"] * 3
ROWS = [(f"photos/{i:02}.png", NAMES[LABELS[i]], SPLITS[i]) for i in range(12)]


def text(rows=ROWS, header=("file", "class", "split"), separator=",", end="\n"):
    def quoted(cell):
        return f'"{cell}"' if separator.strip(" ") in str(cell) else str(cell)

    return "".join(separator.join(map(quoted, row)) + end for row in [header, *rows])


@pytest.fixture
def table(tmp_path):
    for (file, _, _), image in zip(ROWS, IMAGES, strict=True):
        write_image(tmp_path / file, image)

    def write(content, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(content.encode(encoding))
        return tmp_path / "labels.csv"

    return write


def assert_whole(dataset, names=NAMES):
    assert dataset.class_names == names
    splits = dataset.train, dataset.validation, dataset.test
    assert list(map(len, splits)) == [6, 3, 3]
    np.testing.assert_array_equal(np.concatenate([split.images for split in splits]), IMAGES)
    np.testing.assert_array_equal(np.concatenate([split.labels for split in splits]), LABELS)


SAVED = {
    "plain": text(),
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "spaces after commas": text(separator=", "),
    "Excel": "\ufeff" + text(end=",,\r\n"),
    "old Mac": text(end="\r"),
    "empty rows": "\n" + text(end="\n,,\n \n"),
    "title": 'sep=;\nMy 5" photos, by class;;\n;;\n' + text(separator=";"),
    "other headings": text(header=("File_Name", " LABEL ", "Subset")),
    "other columns": text(
        [(7, *row[::-1], "a,\nb") for row in ROWS], ("", "set", "label", "path", "x")
    ),
    "sorted otherwise": text(ROWS[::-1]),
    "Windows paths": text().replace("photos/", ".\\photos\\"),
    "decomposed accents": unicodedata.normalize("NFD", text()),
    "splits in other words": text().replace("val", "Validation").replace("test", "TEST"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(table, content, caplog):
    assert_whole(open_dataset(table(content)))
    assert not caplog.text


def test_paths_may_be_absolute_and_spelled_with_other_accents(table, tmp_path):
    (tmp_path / "photos").rename(tmp_path / unicodedata.normalize("NFD", "été"))
    assert_whole(open_dataset(table(text().replace("photos", f"{tmp_path}/été"))))


def test_keys_name_the_columns_and_complete_the_paths(table):
    rows = [(file[7:9], "wrong", name, split) for file, name, split in ROWS]
    path = table(text(rows, ("id", "label", "Art", "Teil")))
    with refused("'file'", "'id', 'label', 'Art', 'Teil'", "--config.data.file_column"):
        open_dataset(path)
    keys = {"file_column": "id", "class_column": "art", "split_column": "Teil"}
    with refused("12 of the 12", "00 (line 2)", "file_pattern"):
        open_dataset(path, Options(**keys))
    assert_whole(open_dataset(path, Options(**keys, file_pattern="photos/{}.png")))
    with refused("split_column is 'part'", "'Teil'"):
        open_dataset(path, Options(**keys | {"split_column": "part"}))


@pytest.mark.parametrize("spelling", ["{}", "{}.0", "{:.18e}"])
def test_numbers_are_classes_in_the_order_of_their_values(table, spelling):
    rows = [(f, spelling.format((2, 9, 10)[NAMES.index(name)]), split) for f, name, split in ROWS]
    assert_whole(open_dataset(table(text(rows))), ("2", "9", "10"))
    assert_whole(open_dataset(table(text(rows)), Options(class_names=NAMES)))


def test_without_splits_they_are_held_out_and_all_rows_are_evaluated(table):
    path = table(text([row[:2] for row in ROWS], ("file", "class")))
    dataset = open_dataset(path)
    assert (len(dataset.train), len(dataset.validation), len(dataset.test)) == (6, 3, 3)
    split = open_evaluation(path, NAMES[::-1], dataset.preprocessing)
    np.testing.assert_array_equal(split.labels, 2 - LABELS)
    assert split.name(4) == str(path.parent / "photos/04.png")


@pytest.mark.parametrize(
    "row, phrases",
    [
        ("gone.png,ant,test", ["1 of the 13", "gone.png (line 14)", "skip_corrupt"]),
        ("photos,ant,test", ["photos (line 14)"]),
        ("photos/00.png,wasp,train", ["photos/00.png (lines 2 and 14)"]),
        (f"./photos/00.png,{ROWS[0][1]},test", ["photos/00.png (lines 2 and 14)"]),
        ("a.png,,test", ["line 14", "a.png no class", "exclude_classes"]),
        (",ant,test", ["line 14", "no file"]),
        ("a.png,ant", ["line 14", "the split ''"]),
        ("a.png,ant,not test", ["line 14", "'not test'"]),
        ("a.png,bee, queen,test", ["line 14", "more cells"]),
        ('a.png,"ant,test\nb.png,ant,test', ["line 14", "quotes"]),
    ],
)
def test_a_bad_row_is_named(table, row, phrases):
    with refused("labels.csv", *phrases):
        open_dataset(table(text() + row))


@pytest.mark.parametrize(
    "content, encoding, phrase",
    [
        (text(), "cp1252", "CSV UTF-8"),
        (text(), "utf-16", "CSV UTF-8"),
        ("\n", "utf-8", "is empty"),
        (text([]), "utf-8", "no rows"),
        (text(ROWS[1:], ROWS[0]), "utf-8", "Add a header"),
        (text(header=("file", "class", "label")), "utf-8", "'class' or 'label'"),
    ],
    ids=["Windows", "UTF-16", "empty", "only a header", "no header", "two columns of classes"],
)
def test_a_bad_table_is_refused_with_the_cause(table, content, encoding, phrase):
    with refused("labels.csv", phrase):
        open_dataset(table(content, encoding))


def test_rows_that_are_left_out_are_named(table, tmp_path, caplog):
    write_image(tmp_path / "new.png", IMAGES[0])
    path = table(text([*ROWS, ROWS[1], ("gone.png", "ant", "test"), ("new.png", "", "test")]))
    assert_whole(open_dataset(path, Options(skip_corrupt=True, exclude_classes=("",))))
    assert "photos/01.png (lines 3 and 14)" in caplog.text
    assert "gone.png (line 15)" in caplog.text


@pytest.mark.parametrize("heading", ["data set", "Usage", "phase", "fold", ""])
def test_a_column_of_splits_is_known_by_its_cells(table, heading):
    path = table(text([(*row, "x") for row in ROWS], ("file", "class", heading, "note")))
    assert_whole(open_dataset(path))
    assert not open_dataset(path, Options(split_column=None)).test.is_published


@pytest.mark.parametrize(
    "headings, cells",
    [
        (["Usage"], lambda split: [split.replace("test", "PublicTest")]),
        (["group"], lambda split: [split.replace("test", "holdout")]),
        (["is_valid"], lambda split: [split == "val"]),
        (["partition"], lambda split: [len(split)]),
        (["first", "second"], lambda split: [split, split]),
    ],
)
def test_a_column_that_may_hold_splits_is_ambiguous(table, headings, cells):
    path = table(text([(*row[:2], *cells(row[2])) for row in ROWS], ("file", "class", *headings)))
    with refused("ambiguous", *map(repr, headings), "--config.data.split_column"):
        open_dataset(path)
    assert not open_dataset(path, Options(split_column=None)).test.is_published


@pytest.mark.parametrize(
    "no, yes", [(0, 1), (0.0, 1.0), ("FALSE", "TRUE"), ("0.0E+00", "1.0E+00"), ("", 1)]
)
def test_a_column_for_each_class_gives_the_classes(table, no, yes):
    rows = [(f, f"id{f}", *(yes if n == name else no for n in NAMES), s) for f, name, s in ROWS]
    header = ("image", "id", *NAMES, "split")
    assert_whole(open_dataset(table(text(rows, header))))
    with refused("line 2", "several classes", "'ant', 'émeu'"):
        open_dataset(table(text([(*rows[0][:4], yes, "train"), *rows[1:]], header)))


def test_columns_for_each_class_beside_another_that_may_be_the_classes(table):
    rows = [(f, "NS"[s == "test"], *(int(n == name) for n in NAMES), s) for f, name, s in ROWS]
    path = table(text(rows, ("file", "site", *"abc", "split")))
    with refused("ambiguous", "'site'", "--config.data.class_column", "a,b,c"):
        open_dataset(path)
    assert_whole(open_dataset(path, Options(class_column="a,b,c")), tuple("abc"))


def test_a_folder_points_to_its_table(table, tmp_path):
    path = table(text())
    with refused(f"--config.data.source={path}"):
        open_dataset(tmp_path)
    path = path.rename(tmp_path / "photos" / path.name)
    with refused(f"--config.data.source={path}"):
        open_dataset(path.parent)


def test_class_folders_beside_a_table_are_read_as_without_it(tmp_path, caplog):
    write_folder(tmp_path, IMAGES, LABELS)
    before = open_dataset(tmp_path)
    (tmp_path / "labels.csv").write_text(text(), "utf-8")
    assert open_dataset(tmp_path).train.fingerprint() == before.train.fingerprint()
    assert f"--config.data.source={tmp_path / 'labels.csv'}" in caplog.text


def test_a_table_with_no_classes_is_refused_with_all_of_its_headings(table):
    with refused("'file', 'animal', 'split'", "--config.data.class_column"):
        open_dataset(table(text(header=("file", "animal", "split"))))
