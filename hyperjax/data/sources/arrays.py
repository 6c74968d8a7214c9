"""Sources that hold a whole split in one array: mappings and .npz files."""

import dataclasses
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hyperjax.data import targets
from hyperjax.data.arrays import (
    as_batch,
    channels_last,
    layout_of,
    read_array,
    report_rounding,
)
from hyperjax.data.examples import (
    CLASSIFICATION,
    MULTILABEL,
    RECONSTRUCTION,
    REGRESSION,
    SEGMENTATION,
    TRAIN,
    Naming,
    Source,
    split_named,
)
from hyperjax.data.files import log, reading, some
from hyperjax.data.images import ArrayImages, Images, ListedSeries
from hyperjax.data.labels import (
    as_groups,
    as_labels,
    labelled_source,
    listed_names,
    one_hot_columns,
    sorted_names,
    source_with_targets,
)
from hyperjax.data.masks import as_masks
from hyperjax.data.options import Options, is_series
from hyperjax.errors import UserError

_CLASS_NAMES = "class_names"
_ROLES = {
    **dict.fromkeys(["x", "image", "images", "data"], "images"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "labels"),
}
_MASK_ROLES = dict.fromkeys(["mask", "masks"], "labels")
_GROUP_ROLES = dict.fromkeys(["group", "groups"], "groups")


class Pair(NamedTuple):
    """One split's arrays as they were stored, and what the user calls them."""

    images: Any
    labels: Any
    images_name: str
    labels_name: str


def from_pairs(
    name: str, pairs: Mapping[str, Pair], options: Options, listed: ArrayLike | None = None
) -> Source:
    """A source from each split's arrays, in any usual layout and with any usual labels."""
    splits = {}
    for split, pair in pairs.items():
        images, labels = (
            _as_images(pair.images, pair.images_name, name, options)[0],
            _classes(pair, name),
        )
        require_equal_counts(name, pair._replace(labels=labels))
        splits[split] = images, labels
    source = labelled_source(name, splits, options, listed)
    columns = {p.labels_name: n for p in pairs.values() if (n := one_hot_columns(p.labels))}
    if columns and listed is not None:
        columns[_CLASS_NAMES] = len(source.class_names)
    if len(set(columns.values())) > 1 and not options.allow_ambiguous:
        found = ", ".join(f"{key} has {count}" for key, count in columns.items())
        raise UserError(
            f"The one-hot labels of {name} differ in their number of classes: {found}.\n"
            "Give every split a column for each class, or give numbers or names."
        )
    if listed is not None:  # That says what the columns stand for.
        return source
    return dataclasses.replace(source, one_hot_columns=max(columns.values(), default=0))


def _classes(pair: Pair, source: str) -> np.ndarray:
    name = f"{pair.labels_name} in {source}"
    if targets.is_listed(pair.labels):
        targets.refuse(pair.labels, name, CLASSIFICATION, "one label for each image")
    try:
        return as_labels(pair.labels, name)
    except UserError as error:
        advice = targets.other_task(targets.suited_task(pair.labels), CLASSIFICATION)
        raise UserError(f"{error}{advice}") from None


def _as_images(given: Any, key: str, source: str, options: Options) -> tuple[Images, str]:
    """The examples, and the layout that they were stored in."""
    title, layout = f"{key} in {source}", str(options.layout)
    is_list = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.dtype(object)
    if is_list and is_series(layout) and len({np.shape(each) for each in given}) > 1:
        names = [f"{key}[{index}] in {source}" for index in range(len(given))]
        series = [
            as_batch(x, name, layout, is_one=True) for x, name in zip(given, names, strict=True)
        ]
        return ListedSeries(
            [channels_last(x, layout, title)[0] for x in series], key, title
        ), layout
    batch = as_batch(list(given) if is_list else given, title, layout)
    layout = layout or _layout(batch.shape, title, options)
    batch = channels_last(batch, layout, title)
    if options.dtype == "float32":
        report_rounding(batch, title)
    return ArrayImages(batch, key, title), layout


def _layout(shape: tuple[int, ...], name: str, options: Options) -> str:
    may_be_series = len(shape) == 3 and options.dtype == "float32" and shape[1] != shape[2]
    if may_be_series and not options.allow_ambiguous:
        raise UserError(
            f"It is ambiguous whether {name}, of shape {shape}, holds grey images or series.\n"
            "Set --config.data.layout=NHW for images, or NTC or NCT for series."
        )
    return layout_of(shape, name, options.allow_ambiguous)


def require_emnist_layout(name: str, options: Options) -> None:
    if not options.layout and not options.allow_ambiguous:
        raise UserError(
            f"EMNIST stores its images transposed, so it is ambiguous which way up {name} is.\n"
            "Set --config.data.layout=NWH to turn them upright, or NHW to keep them."
        )


def require_equal_counts(name: object, pair: Pair) -> None:
    images, labels = len(pair.images), len(pair.labels)
    if images != labels:
        raise UserError(
            f"In {name}, {pair.images_name} has {images} images but {pair.labels_name} has "
            f"{labels} labels. Give one label for each image."
        )


def from_mapping(arrays: Mapping[str, Any], name: str, options: Options, kind: str) -> Source:
    known = _ROLES | _GROUP_ROLES | (_MASK_ROLES if kind == SEGMENTATION else {})
    roles = {key: _role(key, known) for key in arrays if key != _CLASS_NAMES}
    unused = "groups" if options.group_column is None else None
    used = {key: role for key, role in roles.items() if role and role != unused}
    keys, listed = (
        _keys_by_split(used, arrays, name, kind != RECONSTRUCTION),
        arrays.get(_CLASS_NAMES),
    )
    pairs = {
        split: Pair(
            arrays[k["images"]], arrays.get(k.get("labels", "")), k["images"], k.get("labels", "")
        )
        for split, k in keys.items()
    }
    given = next(iter(pairs.values())).labels
    may_drop = kind == RECONSTRUCTION and given is not None
    if drops_labels := may_drop and targets.suited_task(given) == CLASSIFICATION:
        advice = targets.other_task(CLASSIFICATION, kind)
        log.warning(
            "%s has labels and no target images, so each image is its own target.%s", name, advice
        )
    if kind == CLASSIFICATION or drops_labels:
        source = from_pairs(name, pairs, options, listed)
    else:
        names = listed_names(listed, name) if listed is not None else []
        source = _with_other_targets(name, pairs, names, options, kind)
    groups = {}
    for split, k in keys.items():
        if "groups" in k:
            groups[split] = as_groups(arrays[k["groups"]], f"{k['groups']} in {name}")
            if len(groups[split]) != len(pairs[split].images):
                raise UserError(
                    f"In {name}, {k['images']} has {len(pairs[split].images)} images but "
                    f"{k['groups']} has {len(groups[split])} entries. Give one for each image."
                )
    unknown = tuple(key for key, role in roles.items() if not role)
    return dataclasses.replace(source.with_parts(groups=groups), unknown_keys=unknown)


def _with_other_targets(
    name: str, pairs: Mapping[str, Pair], names: list[str], options: Options, kind: str
) -> Source:
    """``names`` are the source's own for its classes or values, if it has any."""
    naming = Naming.LISTED if names else Naming.NUMBERED
    if kind == MULTILABEL and any(targets.is_listed(pair.labels, 1) for pair in pairs.values()):
        rows = {
            s: [as_labels(list(row), name).astype(str).tolist() for row in p.labels]
            for s, p in pairs.items()
        }
        if not names:
            found = {label for each in rows.values() for row in each for label in row}
            names, naming = sorted_names(found), Naming.FOUND
        pairs = {
            s: p._replace(labels=targets.listed_flags(rows[s], names, name))
            for s, p in pairs.items()
        }
    splits, widths = {}, {_CLASS_NAMES: len(names)} if names else {}
    for split, pair in pairs.items():
        images, layout = _as_images(pair.images, pair.images_name, name, options)
        read = None if pair.labels is None else _as_targets(pair, name, layout, options, kind)
        if read is not None:
            require_equal_counts(name, pair)
        if isinstance(read, np.ndarray):
            widths[pair.labels_name] = read.shape[1]
        splits[split] = images, len(pair.images), read
    if len(set(widths.values())) > 1:
        counts = ", ".join(f"{key} has {count}" for key, count in widths.items())
        advice = targets.other_task(targets.suited_task(pair.labels), kind)
        raise UserError(f"The number of targets differs within {name}: {counts}.{advice}")
    if kind == SEGMENTATION:
        names = names or list(options.class_names)
    elif kind != RECONSTRUCTION:
        names = names or list(targets.column_names(max(widths.values())))
    return source_with_targets(name, kind, names, naming, splits)


def _as_targets(
    pair: Pair, source: str, layout: str, options: Options, kind: str
) -> np.ndarray | Images:
    given, key, name = pair.labels, pair.labels_name, f"{pair.labels_name} in {source}"
    if kind == MULTILABEL:
        return targets.as_flags(given, name)
    if kind == REGRESSION:
        return targets.as_values(given, name)
    if kind == SEGMENTATION:
        return ArrayImages(as_masks(given, name, layout), key, name)
    if targets.suited_task(given) not in (SEGMENTATION, RECONSTRUCTION):
        targets.refuse(given, name, kind, "an image for each example, or no targets")
    # Grey beside colour has an axis less, and so a layout of its own.
    own: Any = layout if len(layout) == np.ndim(given) or is_series(layout) else ""
    return _as_images(given, key, source, dataclasses.replace(options, layout=own))[0]


class Archive(Mapping[str, np.ndarray]):
    """The arrays of an ``.npz`` file. Each is checked and read only when it is asked for."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
            self._members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}

    def __getitem__(self, key: str) -> np.ndarray:
        path, member = self._path, self._members[key]
        with (
            reading(path, "an .npz file"),
            zipfile.ZipFile(path) as zipped,
            zipped.open(member) as file,
        ):
            return read_array(file, member.file_size, f"{key} in {self._name}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def read_examples(path: Path) -> dict[str, np.ndarray]:
    """The arrays of examples in an ``.npz`` file, which need no labels."""
    archive = Archive(path, str(path))
    if found := {key: archive[key] for key in archive if _role(key, _ROLES) == "images"}:
        return found
    raise UserError(f"{path} holds {some(archive, 8) or 'nothing'}. Save the examples as x.")


def _role(key: str, roles: Mapping[str, str]) -> str | None:
    words = [word for word in re.split(r"[\W_]+", str(key).lower()) if not split_named(word)]
    return roles.get(words[0]) if len(words) == 1 else None


def _keys_by_split(
    used: Mapping[str, str], keys: Iterable[str], name: str, needs_labels: bool
) -> dict[str, dict[str, str]]:
    """For each split, the keys of its images, labels and any groups. ``used`` gives their roles."""
    found: dict[str | None, dict[str, str]] = {}
    for key, role in used.items():
        if (other := found.setdefault(split_named(key), {}).setdefault(role, key)) != key:
            raise UserError(f"It is ambiguous whether {other} or {key} holds the {role} of {name}.")
    for roles in found.values():
        if roles.keys() == {"groups"} and len(found) > 1:
            raise UserError(
                f"It is ambiguous which images of {name} {roles['groups']} is for. Name it as they "
                "are named: groups beside x, and groups_train beside x_train."
            )
    if None in found and TRAIN in found:
        raise UserError(
            f"It is ambiguous whether to train on {some(found[None].values())} or on "
            f"{some(found[TRAIN].values())} in {name}. Keep one pair."
        )
    has_labels = needs_labels or any("labels" in roles for roles in found.values())
    needed = {"images", "labels"} if has_labels else {"images"}
    is_unlabelled = bool(found) and all(roles.keys() == {"images"} for roles in found.values())
    if not found or not all(needed <= roles.keys() for roles in found.values()):
        raise UserError(
            f"Expected pairs of images and labels in {name}; found {some(keys, 8) or 'nothing'}. "
            "Use the keys x_train, y_train, x_test and y_test, or x and y."
            + (" An autoencoder, --config.task=reconstruction, needs no labels." * is_unlabelled)
        )
    return {split or TRAIN: roles for split, roles in found.items()}
