"""From a source to its splits: read, divide, check, choose the preprocessing, load."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hyperjax.data import affnist, labels
from hyperjax.data.cache import cached
from hyperjax.data.examples import TEST, TRAIN, VALIDATION, Examples
from hyperjax.data.files import log, some, user_path
from hyperjax.data.images import Measures, require_enough_bits
from hyperjax.data.loader import Job, Reader, Split, is_ready, room_for_images
from hyperjax.data.options import DEFAULTS, PUBLISHED_STATISTICS, Options
from hyperjax.data.preprocessing import (
    Preprocessing,
    reduction_factors,
    require_fit,
    require_known_bands,
    shrunk_to_fit,
)
from hyperjax.data.scale import Extent, Scale, conventional_scale, given_scale
from hyperjax.data.sources import SourceLike, read_source
from hyperjax.data.splitting import Seen, redrawn, three_splits
from hyperjax.errors import UserError

# Stored runs depend on this: larger data has another fingerprint, and sampled statistics.
_LARGE_BYTES = 2**30
# An image's `images.Measures`, as a row of an array. A skipped image has zeros.
_EXTENT = [("kind", "U7"), ("low", float), ("high", float), ("whole", bool)]
_MEASURES = np.dtype([("shape", int, 3), ("extent", _EXTENT), ("is_cut", bool)])
_Splits = dict[str, Examples]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Everything that training needs of the data.

    >>> dataset = hj.data.open_dataset("sample")
    >>> dataset.class_names[:2], dataset.preprocessing.shape
    (('T-shirt/top', 'Trouser'), (28, 28, 1))
    """

    class_names: tuple[str, ...]
    train: Split
    validation: Split | None
    test: Split
    preprocessing: Preprocessing


def open_dataset(
    source: SourceLike,
    options: Options = DEFAULTS,
    *,
    check: Callable[[tuple[int, ...], int], None] | None = None,
    ancestors: Sequence[Seen] | None = (),
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """Opens ``source`` for training, and checks every image that it will use.

    ``source`` is "sample", "tfds:NAME", a path, or arrays under the keys of an ``.npz`` file. It
    takes the place of ``options.source``. Splits that it lacks are held out of its training
    images, the same ones on every call. Copies of an image stay in one of them, and what
    ``ancestors`` have seen stays in training; with None, they are drawn by label alone. ``check``
    gets the image shape and the number of classes before the images are loaded, and may raise.

    A run that has begun passes its ``preprocessing``. Then nothing is decided again, and data
    that a new run would be refused is read as it was.

    >>> images = np.random.default_rng(0).random((100, 8, 8))
    >>> dataset = hj.data.open_dataset({"x": images, "y": np.arange(100) % 2})
    >>> len(dataset.train), len(dataset.validation), len(dataset.test)
    (72, 8, 20)
    """
    is_new = preprocessing is None
    opened = labels.with_names(read_source(source, options), options.class_names)
    if is_new:
        labels.require_keys_apply(opened, options)
    opened = labels.without(opened, options.exclude_classes)
    if is_new:
        labels.require_one_class_a_label(opened, options)

    tests_itself = options.test_source.removeprefix(affnist.PREFIX) in ("", opened.name)
    splits = three_splits(opened, options, needs_test=tests_itself)
    if not tests_itself:
        splits[TEST] = _examples_to_score(options.test_source, opened.class_names, options)
    if 0 < (n := options.test_limit) < len(test := splits[TEST]):
        splits[TEST] = test.take(np.arange(n), f"the first {n:,} images of {test.description}")
    labels.require_trainable(opened, splits)

    splits = _survey(splits, options)
    if preprocessing is None:
        roles = (TRAIN, VALIDATION, TEST) if tests_itself else (TRAIN, VALIDATION)
        scale = _choose_scale([splits[role] for role in roles if role in splits], options)
        preprocessing = _choose_geometry(splits[TRAIN].shapes, options).on_scale(scale)
        if not tests_itself:
            _require_on_scale(splits[TEST], preprocessing)
    if check:
        check(preprocessing.shape, len(opened.class_names))
    given = _given_statistics(opened.name, preprocessing.channels, options) if is_new else {}
    _require_fitting(splits.values(), preprocessing, options)

    loaded = _as_splits(splits, preprocessing, options)
    if ancestors is not None and (mended := redrawn(loaded, ancestors, options)):
        splits |= {role: examples for role, (examples, _) in mended.items()}
        loaded = _as_splits(splits, preprocessing, options)
        for role in loaded.keys() & mended:
            loaded[role].known_identities[None] = mended[role][1]
    if tests_itself and options.test_source.startswith(affnist.PREFIX):
        generated = {TEST: affnist.transformed(splits[TEST], options)}
        loaded |= _as_splits(generated, preprocessing, options)
    for split in loaded.values():
        split.load()
    if is_new:
        preprocessing = _with_statistics(preprocessing, loaded[TRAIN], given, options.normalise)
    return Dataset(
        opened.class_names, loaded[TRAIN], loaded.get(VALIDATION), loaded[TEST], preprocessing
    )


def open_evaluation(
    source: SourceLike,
    class_names: Sequence[str],
    preprocessing: Preprocessing,
    options: Options = DEFAULTS,
) -> Split:
    """The test split of ``source``, or all of it if it has no splits, as a trained model needs it.

    Labels are positions in the model's ``class_names``, matched by name. The ``options``
    describe ``source``: their ``layout`` and ``pixel_range`` replace the preprocessing's.

    >>> arrays = {"x": np.zeros((3, 8, 8)), "y": ["cat", "dog", "cat"]}
    >>> split = hj.data.open_evaluation(arrays, ["dog", "cat"], hj.data.Preprocessing(32, 32, 3))
    >>> split.labels.tolist(), split.images.shape
    ([1, 0, 1], (3, 32, 32, 3))
    """
    known: Any = {"layout": options.layout or preprocessing.layout, "dtype": preprocessing.dtype}
    options = dataclasses.replace(options, **known)
    preprocessing = preprocessing.described_by(options)
    splits = _survey({TEST: _examples_to_score(source, class_names, options)}, options)
    _require_on_scale(splits[TEST], preprocessing)
    return _load_to_score(splits, preprocessing, options)


def open_undivided(
    source: SourceLike, class_names: Sequence[str], preprocessing: Preprocessing, options: Options
) -> Split:
    """`open_evaluation` for the images that `open_dataset` draws its held-out splits from."""
    examples = _examples_to_score(source, class_names, options, (TRAIN, VALIDATION, TEST))
    return _load_to_score(_survey({TEST: examples}, options), preprocessing, options)


def _load_to_score(splits: _Splits, preprocessing: Preprocessing, options: Options) -> Split:
    _require_fitting(splits.values(), preprocessing, options)
    split = _as_splits(splits, preprocessing, options)[TEST]
    split.load()
    return split


def _examples_to_score(
    source: SourceLike,
    class_names: Sequence[str],
    options: Options,
    preferred: Sequence[str] = (TEST, VALIDATION, TRAIN),
) -> Examples:
    if isinstance(source, str) and source.startswith(affnist.PREFIX):
        if original := source.removeprefix(affnist.PREFIX):
            examples = _examples_to_score(original, class_names, options)
            return affnist.transformed(examples, options)
        raise UserError(f"Name the source to transform, as in {affnist.PREFIX}{options.source}.")
    opened = read_source(source, options)
    if not set(opened.class_names) & {*class_names, *options.exclude_classes}:
        opened = labels.with_names(opened, options.class_names)
    split = next(split for split in preferred if split in opened.splits)
    opened = dataclasses.replace(opened, splits={split: opened.splits[split]})
    opened = labels.without(opened, options.exclude_classes)
    return labels.matched(opened, opened.splits[split], class_names, options)


def _survey(splits: _Splits, options: Options) -> _Splits:
    """A first pass over the images: the readable ones, with their shapes and extents."""
    readable, corrupt, cut = {}, list[str](), list[tuple[str, float]]()
    for role, examples in splits.items():
        images, rows = examples.images, examples.rows
        if images.shape:
            readable[role] = dataclasses.replace(examples, extents=images.extents(rows))
            continue
        measure = partial(_measures, examples, options.skip_corrupt)
        job = Job(measure, _MEASURES, options.workers)
        table = cached(examples, "measures", partial(job.gather, examples, "Checking images"))
        for index in np.flatnonzero(table["shape"][:, 0] == 0).tolist():  # Skipped earlier.
            table[index] = measure(index)
        good = table["shape"][:, 0] > 0
        corrupt += map(images.name, rows[~good])
        if not good.any():
            raise UserError(f"No image of {examples.description} can be read: {some(corrupt)}.")
        shapes, found, is_cut = table["shape"], table["extent"], table["is_cut"]
        cut += zip(map(images.name, rows[is_cut]), found["high"][is_cut], strict=True)
        extents = list(map(Extent._make, np.unique(found[good]).tolist()))
        readable[role] = dataclasses.replace(examples, shapes=shapes, extents=extents).take(good)
    if corrupt:
        files = "file" if len(corrupt) == 1 else "files"
        log.warning("Skipped %d corrupt %s: %s.", len(corrupt), files, some(corrupt, 10))
    require_enough_bits(cut, options.dtype, options)
    return readable


def _measures(examples: Examples, skip_corrupt: bool, index: int) -> Measures:
    try:
        return examples.images.measure(examples.rows[index])
    except UserError as error:
        if skip_corrupt:
            return Measures((0, 0, 0), Extent("", 0, 0, False))
        raise UserError(f"{error}\nTo skip such files: --config.data.skip_corrupt") from error


def _choose_scale(splits: Sequence[Examples], options: Options) -> Scale:
    if options.dtype == "float32":
        return Scale({})
    if options.pixel_range:
        return given_scale(options.pixel_range, (e for split in splits for e in split.extents))
    return conventional_scale([(e.title, e.extents) for e in splits])


def _require_on_scale(examples: Examples, preprocessing: Preprocessing) -> None:
    if preprocessing.dtype == "uint8":
        in_file = bool(examples.images.location)
        preprocessing.scale.require_suited(examples.extents, len(examples), examples.title, in_file)


def _choose_geometry(shapes: np.ndarray, options: Options) -> Preprocessing:
    """The size and channels for a model that trains on images of these ``shapes``."""
    # The median is the size of any majority, and no few odd images can move it far.
    size = options.image_size or np.sort(shapes[:, :2], axis=0)[(len(shapes) - 1) // 2].tolist()
    height, width = size[0], size[-1]
    content_size: tuple[int, ...] = ()
    if options.canvas:
        content_size = shrunk_to_fit(height, width, options.canvas)
        height = width = options.canvas
    if options.erase >= (side := min(height, width)):
        raise UserError(
            f"--config.data.erase must be less than the images' side, {side}; got {options.erase}."
        )
    return Preprocessing(
        height,
        width,
        options.channels or int(shapes[:, 2].max()),
        crop_fraction=options.crop_fraction,
        content_size=content_size,
        layout=options.layout,
        dtype=options.dtype,
        interpolation=options.interpolation or "bilinear",
    )


def _require_fitting(splits: Iterable[Examples], geometry: Preprocessing, options: Options) -> None:
    """Refuses shapes that cannot be brought to the model's, and says how many others are."""
    full = geometry.height, geometry.width
    size, total, resized, converted = geometry.content_size or full, 0, 0, 0
    for examples in splits:
        shapes, first, counts = np.unique(examples.shapes, True, return_counts=True, axis=0)
        for shape, row, count in zip(shapes.tolist(), examples.rows[first], counts, strict=True):
            name = examples.description if len(shapes) == 1 else examples.images.name(row)
            require_fit(shape, geometry, name)
            require_known_bands(shape[2], geometry.channels, options, name)
            total += count
            resized += count * (tuple(shape[:2]) not in (size, full))
            converted += count * (shape[2] != geometry.channels)
    if resized:
        log.info(
            "%d of %d images are resized and centre-cropped to %d×%d (data.image_size).",
            *(resized, total, *size),
        )
    if converted:
        kind = "grey" if geometry.channels == 1 else "colour"
        log.info("%d of %d images are converted to %s.", converted, total, kind)


def _as_splits(splits: _Splits, preprocessing: Preprocessing, options: Options) -> dict[str, Split]:
    """Chooses between memory and a stream. Nothing is decoded yet."""
    image_bytes = math.prod(preprocessing.shape) * np.dtype(preprocessing.dtype).itemsize
    to_decode = sum(len(e) for e in splits.values() if not is_ready(e, preprocessing))
    is_large = options.stream is None and to_decode * image_bytes > _LARGE_BYTES
    is_cropped = options.resized_crop and TRAIN in splits
    to_keep = sum(len(e) for role, e in splits.items() if not (is_cropped and role == TRAIN))
    room = room_for_images() - to_keep * image_bytes
    stream = bool(options.stream) or (is_large and room < 0)
    readers = {role: Reader(e, preprocessing) for role, e in splits.items() if len(e)}
    if is_cropped:
        train, factors = splits[TRAIN], np.ones(len(splits[TRAIN]), int)
        if train.images.location and options.reduced_decoding:
            factors = reduction_factors(train.shapes, preprocessing)
        depths = np.where(train.shapes[:, 2] == 3, 4, train.shapes[:, 2])  # Pillow pads RGB.
        size = (train.shapes[:, :2].prod(axis=1, dtype=float) * depths / factors**2).sum()
        keeps = train.images.location and not stream and size <= room
        readers[TRAIN] = Reader(train, preprocessing, factors, {} if keeps else None)
    return {role: Split(r, stream, is_large, options.workers) for role, r in readers.items()}


def _given_statistics(source: str, channels: int, options: Options) -> dict[str, tuple[float, ...]]:
    """Those of the options' ``mean`` and ``std`` that hold for this source."""
    given = {key: value for key in ("mean", "std") if (value := getattr(options, key))}
    owner = options.statistics_of
    theirs = [key for key in given if owner and key not in options.fixed_statistics]
    if not options.normalise:
        if unused := [key for key in given if key not in theirs]:
            raise UserError(
                f"--config.data.{unused[0]} has no effect without --config.data.normalise=True. "
                "Set that, or leave it out."
            )
        return {}
    misfits = [key for key, value in given.items() if len(value) not in (1, channels)]
    is_for_pixels = owner in PUBLISHED_STATISTICS and options.dtype != "uint8"
    is_owner = theirs and user_path(source).resolve() == user_path(owner).resolve()
    if theirs and (set(theirs) & set(misfits) or is_for_pixels or not is_owner):
        log.info(
            "Measuring the %s of %s: data.statistics_of says that the given values are for %s.",
            *(" and ".join(theirs), source, owner),
        )
        given = {key: value for key, value in given.items() if key not in theirs}
    if wrong := [key for key in misfits if key in given]:
        raise UserError(
            f"--config.data.{wrong[0]} has {len(given[wrong[0]])} numbers, but the images have "
            f"{channels} channels. Give one for each, or () to measure it."
        )
    return given


def _with_statistics(
    geometry: Preprocessing, train: Split, given: dict[str, Any], normalise: bool
) -> Preprocessing:
    """Adds the ``given`` mean and deviation, and measures on ``train`` whichever is missing."""
    is_unscaled = geometry.dtype == "float32"
    if not is_unscaled and not normalise:
        return geometry
    if is_unscaled or len(given) < 2:
        low, high, mean, std = _spread(train.sample())
        if is_unscaled:
            ranges = tuple(zip(low.tolist(), high.tolist(), strict=True))
            geometry = dataclasses.replace(geometry, value_ranges=ranges)
        else:
            mean, std = (mean / 255).round(6), (std / 255).round(6)
        std = np.where((low < high) & (std > 0), std, 1)  # A constant has no spread to divide by.
        given = {"mean": mean.tolist(), "std": std.tolist()} | given
    if normalise:
        return dataclasses.replace(geometry, **given)
    # Models start with weights for values that lie around zero, about 1 apart.
    is_awkward = (low < high) & ((np.abs(mean) > 10 * std) | (std > 10) | (std < 0.01))
    for channel in np.flatnonzero(is_awkward)[:1]:
        log.warning(
            "Channel %d has a mean of %g and a deviation of %g, which a model learns from badly. "
            "Set --config.data.normalise=True.",
            *(channel, mean[channel], std[channel]),
        )
    return geometry


def _spread(batches: Iterable[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Each channel's lowest value, highest, mean and deviation, in float64 and in one pass."""
    count, lows, highs = 0, [], []
    mean, squares = np.zeros(1), np.zeros(1)
    for batch in filter(len, batches):
        values = batch.reshape(-1, batch.shape[-1]).astype(np.float64, order="F")
        lows.append(values.min(0))
        highs.append(values.max(0))
        # Deviations, not squares, are summed: a large offset would swamp those.
        shift, share = values.mean(0) - mean, len(values) / (count + len(values))
        squares = squares + len(values) * values.var(0) + count * share * shift**2
        mean, count = mean + share * shift, count + len(values)
    return np.min(lows, 0), np.max(highs, 0), mean, np.sqrt(squares / count)
