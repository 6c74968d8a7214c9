"""A program that has TFDS prepare a data set, then writes an index of its records.

It runs in a process of its own, because TFDS loads TensorFlow, and it imports nothing of hyperjax.
With the index, reading the data needs neither.

    python prepare_tfds.py NAME DATA_DIR MIRROR INDEX.npz
"""

import copy
import difflib
import functools
import json
import os
import sys
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np

# TFDS takes brackets and stars in a path for a pattern, so it is given only relative ones: the
# program works in DATA_DIR.
_DOWNLOADS = Path("downloads")
_LOCAL = "Point --config.data.source at local files instead."


class Refusal(Exception):
    """A failure with a message for the user."""


def configured_tfds() -> Any:
    """TFDS, set to know only its own data sets, and to give up on a server soon."""
    import requests
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.download import downloader

    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    downloader.MAX_RETRIES = 2
    session: Any = requests.Session
    session.request = functools.partialmethod(session.request, timeout=(6, 60))
    return tfds


def find_builder(tfds: Any, name: str) -> Any:
    try:
        builder = tfds.builder(name, data_dir=Path())
    except tfds.core.DatasetNotFoundError:
        near = difflib.get_close_matches(name, tfds.list_builders(), n=1, cutoff=0.7)
        advice = f"Did you mean tfds:{near[0]}?" if near else _LOCAL
        raise Refusal(f"TFDS has no data set {name!r}. {advice}") from None
    if builder.is_prepared() and builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        return builder
    # A folder of our own, since other programs expect TFRecords, and all of SVHN.
    return tfds.builder(name, data_dir=Path("hyperjax"))


def feature_keys(tfds: Any, builder: Any) -> list[str]:
    """The keys of the image and of the label."""
    features, keys = builder.info.features, []
    for kind, usual in ((tfds.features.Image, "image"), (tfds.features.ClassLabel, "label")):
        found = [key for key, feature in features.items() if isinstance(feature, kind)]
        preferred = [key for key in (*(builder.info.supervised_keys or ()), usual) if key in found]
        if not preferred and len(found) != 1:
            raise Refusal(
                f"tfds:{builder.name} is not an image classification set: it has no single "
                f"{usual} among {', '.join(sorted(features.keys()))}."
            )
        keys.append((preferred or found)[0])
    return keys


class Downloads:
    """A download manager that fetches from a mirror, if there is one, and skips some files."""

    def __init__(self, manager: Any, mirror: str, skipped: set[str]) -> None:
        self._manager, self._mirror, self._skipped = manager, mirror, skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def download(self, urls: Any) -> Any:
        if not self._skipped:
            return self._manager.download(self._mirrored(urls))
        wanted = {key: url for key, url in urls.items() if key not in self._skipped}
        return dict.fromkeys(urls) | self._manager.download(self._mirrored(wanted))

    def download_and_extract(self, urls: Any) -> Any:
        return self._manager.download_and_extract(self._mirrored(urls))

    def _mirrored(self, urls: Any) -> Any:
        import tree

        def moved(url: Any) -> Any:
            if isinstance(url, str):
                return f"{self._mirror.rstrip('/')}/{Path(urllib.parse.urlsplit(url).path).name}"
            resource = copy.copy(url)
            resource.url = moved(url.url)
            return resource

        return tree.map_structure(moved, urls) if self._mirror else urls


def prepare(tfds: Any, builder: Any, mirror: str) -> None:
    import requests

    # SVHN's extra split is 1.3 GB that the paper does not use.
    skipped = {"extra"} if builder.name == "svhn_cropped" else set()
    all_splits = builder._split_generators

    @functools.wraps(all_splits)
    def wanted_splits(manager: Any, **arguments: Any) -> Any:
        splits = all_splits(Downloads(manager, mirror, skipped), **arguments)
        return [split for split in splits if split.name not in skipped] if skipped else splits

    builder._split_generators = wanted_splits
    manual = _DOWNLOADS / "manual"
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not any(manual.glob("*")):
        raise Refusal(
            f"tfds:{builder.name} must be downloaded by hand from {builder.info.homepage} into "
            f"{manual.absolute()}.\nOr point --config.data.source at local files."
        )
    try:
        builder.download_and_prepare(
            download_dir=_DOWNLOADS,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            file_format="array_record",
        )
    except requests.RequestException as error:
        place = str(error.request.url) if error.request else mirror or "its server"
        cause = f"{type(error).__name__}: {error}"
        raise Refusal(
            f"Cannot download tfds:{builder.name} from {place}. {cause}\n{_LOCAL}"
        ) from None
    except tfds.download.DownloadError as error:
        raise Refusal(f"Cannot download tfds:{builder.name}: {error}\n{_LOCAL}") from None


def index_records(shards: list[str], image_key: str, label_key: str) -> np.ndarray:
    """For each record its label, and where its encoded image starts and stops."""
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorflow_datasets.proto import tf_example_pb2

    rows = []
    for shard in shards:
        try:
            reader = ArrayRecordReader(shard)
            for _ in range(reader.num_records()):
                record = reader.read()
                features = tf_example_pb2.Example.FromString(record).features.feature
                image = features[image_key].bytes_list.value[0]
                start = record.index(image)
                rows.append((features[label_key].int64_list.value[0], start, start + len(image)))
            reader.close()
        except RuntimeError:
            raise Refusal(
                f"{shard} is damaged or missing.\nDelete its folder to have it prepared again."
            ) from None
    return np.array(rows, np.int32).reshape(-1, 3)


def index(name: str, data_dir: Path, mirror: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    tfds = configured_tfds()
    data_dir.mkdir(parents=True, exist_ok=True)
    os.chdir(data_dir)
    with tfds.testing.disable_gcs_access():  # No server but the data set's own is asked.
        builder = find_builder(tfds, name)
        image_key, label_key = feature_keys(tfds, builder)
        if not builder.is_prepared():
            prepare(tfds, builder, mirror)
    info = builder.info
    shards = {
        str(split): [str(data_dir / file) for file in about.filepaths]
        for split, about in info.splits.items()
    }
    about = {
        "class_names": info.features[label_key].names,
        "shape": info.features[image_key].shape,
        "shards": shards,
    }
    return about, {split: index_records(shards[split], image_key, label_key) for split in shards}


def main(name: str, data_dir: str, mirror: str, output: str) -> None:
    sys.stderr = sys.stdout  # Progress goes to the user; TensorFlow's own log stays behind.
    tables: dict[str, Any] = {}
    try:
        about, tables = index(name, Path(data_dir), mirror)
    except Refusal as refusal:
        about = {"error": str(refusal)}
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        about = {"error": f"TFDS could not prepare {name}. {cause}\n{_LOCAL}"}
    np.savez(output, about=json.dumps(about), **{f"records/{s}": t for s, t in tables.items()})
    sys.stdout.flush()
    os._exit(0)  # After a failure, do not wait for the downloads that are still running.


if __name__ == "__main__":
    main(*sys.argv[1:])
