"""TFDS really downloads, prepares and is read, with a loopback server as its mirror."""

import importlib.util
import io
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hyperjax.data import Options, open_dataset
from hyperjax.data.sources import tfds
from tests.data import formats
from tests.data.formats import pairs, pixels_of
from tests.data.isolation import isolated
from tests.data.refusals import refused
from tests.data.test_processes import use_processes

pytestmark = pytest.mark.slow

SPLITS = formats.two_splits((32, 32, 3))
AWKWARD = "a [1] *?{b,c} 猫 ~#%20@3"


@pytest.fixture(scope="module")
def svhn(tmp_path_factory):
    """Prepares SVHN, then shuts its server. Yields the folder of caches, and what was asked for."""
    with isolated(tmp_path_factory.mktemp("svhn")) as folder:
        with formats.serving(formats.write_svhn(folder / "served", SPLITS)) as (url, asked):
            open_dataset("tfds:svhn_cropped", Options(tfds_mirror=url, tfds_dir=folder / AWKWARD))
        yield folder, asked, url


@pytest.fixture
def prepared(svhn, home, monkeypatch):
    folder, _, url = svhn
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    return {"tfds_dir": str(folder / AWKWARD), "tfds_mirror": url, "validation_fraction": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_svhn_gives_the_examples_that_were_served(prepared, stream):
    dataset = open_dataset("tfds:svhn_cropped", Options(**prepared, stream=stream))
    assert dataset.class_names == tuple("0123456789")
    assert pairs(pixels_of(dataset.train), dataset.train.labels) == pairs(*SPLITS["train"])
    assert pairs(pixels_of(dataset.test), dataset.test.labels) == pairs(*SPLITS["test"])


def test_records_are_decoded_in_processes(prepared, monkeypatch):
    train = open_dataset("tfds:svhn_cropped", Options(**prepared, stream=True, workers=2)).train
    use_processes(monkeypatch)
    assert pairs(pixels_of(train), train.labels) == pairs(*SPLITS["train"])


@pytest.mark.parametrize("layout", ["NHW", "NWH"])
def test_emnist_is_said_to_be_transposed_and_the_layout_turns_it(prepared, monkeypatch, layout):
    index = tfds._index
    monkeypatch.setattr(tfds, "_index", lambda _, *rest: index("tfds:svhn_cropped", *rest))
    test = open_dataset("tfds:emnist/letters", Options(**prepared, layout=layout)).test
    with refused("EMNIST stores its images transposed", "--config.data.layout"):
        open_dataset("tfds:emnist/letters", Options(**prepared))
    stored = test.images.swapaxes(1, 2) if layout == "NWH" else test.images
    assert pairs(stored, test.labels) == pairs(*SPLITS["test"])


def test_svhn_extra_is_not_downloaded(svhn):
    assert sorted(svhn[1]) == ["/test_32x32.mat", "/train_32x32.mat"]


def test_reading_loads_neither_tfds_nor_tensorflow(prepared):
    program = f"""
import sys
import hyperjax.data as data
print(sorted({{"PIL", "grain", "scipy.io", "ml_collections"}} & set(sys.modules)))
split = data.open_dataset("tfds:svhn_cropped", data.Options(**{prepared}, stream=True)).test
print(next(split.batches([[0, 1]])).shape, [m for m in sys.modules if m.startswith("tensorflow")])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[]", "(2, 32, 32, 3) []"], result.stderr


def test_records_that_another_program_prepared_are_used_and_damage_is_noticed(svhn, home, tmp_path):
    shutil.copytree(svhn[0] / AWKWARD / "hyperjax", tmp_path / AWKWARD)
    options = Options(tfds_dir=tmp_path / AWKWARD, tfds_mirror=svhn[2])
    test = open_dataset("tfds:svhn_cropped", options).test
    assert pairs(test.images, test.labels) == pairs(*SPLITS["test"])
    (shard,) = tmp_path.rglob("*-test.array_record*")
    shard.write_bytes(shard.read_bytes()[:1000])
    (index,) = home.rglob("tfds/cache.db")
    index.write_bytes(b"")  # It is made again, and is not what is blamed.
    with refused(shard.parent, "Delete"):
        open_dataset("tfds:svhn_cropped", options)


def test_imagenet_is_tested_on_its_validation_split(home, caplog):
    def jpegs(name, count):
        images = (formats.examples(1, (20 + i, 30, 3), seed=i)[0][0] for i in range(count))
        return {name.format(i + 1): formats.jpeg_bytes(image) for i, image in enumerate(images)}

    validation = jpegs("ILSVRC2012_val_{:08}.JPEG", 3)
    archives = {
        "train": {
            f"{synset}.tar": formats.tar_bytes(jpegs(synset + "_{}.JPEG", 5))
            for synset in ("n01440764", "n01443537")
        },
        "val": validation,
    }
    (manual := home / "tfds" / "downloads" / "manual").mkdir(parents=True)
    for split, members in archives.items():
        (manual / f"ILSVRC2012_img_{split}.tar").write_bytes(formats.tar_bytes(members))
    dataset = open_dataset("tfds:imagenet2012", Options(image_size=(20, 30), per_class=3))
    assert len(dataset.class_names) == 1000
    assert np.bincount(dataset.train.labels).tolist() == [3, 3]
    assert len(dataset.test) == 3
    first = np.asarray(Image.open(io.BytesIO(validation["ILSVRC2012_val_00000001.JPEG"])))
    assert (65, first.tobytes()) in pairs(dataset.test.images, dataset.test.labels)
    assert "its validation split is the test" in caplog.text


def test_a_server_that_is_down_is_reported_with_the_flag_for_local_files():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        mirror = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with refused("Cannot download tfds:cifar10", mirror, "refused", "--config.data.source"):
            open_dataset("tfds:cifar10", Options(tfds_mirror=mirror))


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("mnist", ["Cannot download tfds:mnist", "404", "--config.data.source"]),
        ("cifra10", ["Did you mean tfds:cifar10?"]),
        ("my_photos", ["'my_photos'. Point --config.data.source at"]),
        ("iris", ["not an image classification set"]),
        ("imagenet2012", ["by hand", "manual", "--config.data.source"]),
    ],
)
def test_what_tfds_cannot_give_is_refused(tmp_path, name, phrases):
    with formats.serving(tmp_path) as (url, _), refused(*phrases):
        open_dataset(f"tfds:{name}", Options(tfds_mirror=url))


def test_without_tfds_the_message_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert importlib.util.find_spec("tensorflow_datasets") is None
    with refused('pip install ".[tfds]"', "tensorflow-datasets", "--config.data.source"):
        open_dataset("tfds:mnist")
