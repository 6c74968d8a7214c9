"""From a source to its training, validation and test splits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyperjax.data import affnist, classes
from hyperjax.data.examples import TEST, TRAIN, VALIDATION, ArrayImages, Examples, Source
from hyperjax.data.files import composed
from hyperjax.data.guesses.splits import use_validation_as_test
from hyperjax.data.guesses.statistics import given_statistics
from hyperjax.data.memory import room_for_images
from hyperjax.data.messages import log, some
from hyperjax.data.options import Options, RunOptions
from hyperjax.data.originals import Originals
from hyperjax.data.preprocessing import Preprocessing, leaves_unchanged, require_fit, scale_of
from hyperjax.data.sampling import Purpose, hold_out
from hyperjax.data.seen import Seen, redrawn
from hyperjax.data.sources import SourceLike, read_source
from hyperjax.data.split import Split
from hyperjax.data.statistics import with_statistics
from hyperjax.data.survey import choose_geometry, report_resizing, survey
from hyperjax.errors import UserError

# Stored runs depend on this: larger data has another fingerprint, and sampled statistics.
_LARGE_BYTES = 2**30
_DEFAULTS = Options()
_Arrays = dict[str, np.ndarray]  # By split.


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
    options: Options = _DEFAULTS,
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

    >>> images = np.random.default_rng(0).random((100, 8, 8))
    >>> dataset = hj.data.open_dataset({"x": images, "y": np.arange(100) % 2})
    >>> len(dataset.train), len(dataset.validation), len(dataset.test)
    (72, 8, 20)
    """
    if preprocessing:
        keys: Any = dataclasses.asdict(options) | {"pixel_ranges": preprocessing.pixel_ranges}
        options = RunOptions(**keys)
    whole = classes.with_names(read_source(source, options), options.class_names)
    given_names = tuple(map(composed, options.class_names))
    if given_names not in ((), whole.class_names) and not options.is_stored:
        raise UserError(
            f"--config.data.class_names is for a source with {len(given_names)} classes that have "
            f"only numbers. {whole.name} has {some(map(repr, whole.class_names))}."
        )
    opened = classes.without(whole, options.exclude_classes)
    tests_itself = options.test_source.removeprefix(affnist.PREFIX) in ("", opened.name)
    splits = _three_splits(opened, options, needs_test=tests_itself)
    if not tests_itself:
        splits[TEST] = _examples_to_score(options.test_source, opened.class_names, options)
    splits[TEST] = _limited(splits[TEST], options.test_limit)
    classes.check_trainable(opened, splits, options)
    splits, shapes, scale = survey(splits, options, foreign="" if tests_itself else TEST)
    preprocessing = choose_geometry(shapes[TRAIN], scale, options)
    if options.erase >= (side := min(preprocessing.height, preprocessing.width)):
        raise UserError(
            f"--config.data.erase must be less than the images' side, {side}; got {options.erase}."
        )
    if check:
        check(preprocessing.shape, len(opened.class_names))
    given = given_statistics(whole, preprocessing.channels, options)
    _check_shapes(splits, shapes, preprocessing)
    loaded = _as_splits(splits, shapes, preprocessing, options)
    if ancestors is not None and (members := redrawn(loaded, ancestors, options)):
        log.info(
            "Drew the held-out images again, to keep out those that training uses or has used."
        )
        splits, shapes, identities = _regrouped(members, splits, shapes, loaded)
        loaded = _as_splits(splits, shapes, preprocessing, options, identities)
    if tests_itself and options.test_source.startswith(affnist.PREFIX):
        originals = dataclasses.replace(splits[TEST], images=splits[TEST].images.stored)
        transformed = affnist.transformed(originals, options)
        loaded[TEST] = _load_to_score(transformed, preprocessing, options)
    for split in loaded.values():
        split.load()
    preprocessing = with_statistics(preprocessing, loaded[TRAIN], given, options.normalise)
    return Dataset(
        opened.class_names, loaded[TRAIN], loaded.get(VALIDATION), loaded[TEST], preprocessing
    )


def open_evaluation(
    source: SourceLike,
    class_names: Sequence[str],
    preprocessing: Preprocessing,
    options: Options = _DEFAULTS,
) -> Split:
    """The test split of ``source``, or all of it if it has no splits, as a trained model needs it.

    Labels are positions in the model's ``class_names``, matched by name.

    >>> arrays = {"x": np.zeros((3, 8, 8)), "y": ["cat", "dog", "cat"]}
    >>> split = hj.data.open_evaluation(arrays, ["dog", "cat"], hj.data.Preprocessing(32, 32, 3))
    >>> split.labels.tolist(), split.images.shape
    ([1, 0, 1], (3, 32, 32, 3))
    """
    layout = options.layout or preprocessing.layout
    options = dataclasses.replace(options, layout=layout, dtype=preprocessing.dtype)  # type: ignore[arg-type]
    examples = _examples_to_score(source, class_names, options)
    return _load_to_score(examples, preprocessing, options)


def open_undivided(
    source: SourceLike, class_names: Sequence[str], preprocessing: Preprocessing, options: Options
) -> Split:
    """`open_evaluation` for the images that `open_dataset` draws its held-out splits from."""
    examples = _examples_to_score(source, class_names, options, (TRAIN, VALIDATION, TEST))
    return _load_to_score(examples, preprocessing, options)


def _load_to_score(examples: Examples, preprocessing: Preprocessing, options: Options) -> Split:
    splits, shapes, _ = survey({TEST: examples}, options, scale_of(preprocessing))
    _check_shapes(splits, shapes, preprocessing)
    split = _as_splits(splits, shapes, preprocessing, options)[TEST]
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
        opened = classes.with_names(opened, options.class_names)
    split = next(split for split in preferred if split in opened.splits)
    opened = dataclasses.replace(opened, splits={split: opened.splits[split]})
    opened = classes.without(
        opened, [n for n in options.exclude_classes if n in opened.class_names]
    )
    return classes.matched(opened, opened.splits[split], class_names, options)


def _limited(examples: Examples, limit: int) -> Examples:
    if not 0 < limit < len(examples):
        return examples
    return examples.take(np.arange(limit), f"the first {limit:,} images of {examples.description}")


def _three_splits(source: Source, options: Options, needs_test: bool) -> dict[str, Examples]:
    splits = dict(source.splits)
    if len(splits) == 1:
        splits = {TRAIN: splits.popitem()[1]}
    if TRAIN not in splits:
        raise UserError(f"{source.name} has validation and test splits, but no training split.")
    if needs_test and options.test_on_validation:
        use_validation_as_test(splits, source.name)
    if needs_test and TEST not in splits:
        splits[TRAIN], splits[TEST] = _make_test(splits[TRAIN], source.name, options)
    train = splits[TRAIN]
    fraction = 0 if VALIDATION in splits else options.validation_fraction
    kept, held = hold_out(
        train.labels, fraction, options.split_seed, Purpose.TRAINING, options.per_class
    )
    splits[TRAIN] = train.take(kept)
    if len(held):
        splits[VALIDATION] = train.take(held, f"a validation split held out of {source.name}")
    if len(kept) + len(held) < len(train):
        log.info("Training on a seeded subset of at most %d images a class.", options.per_class)
    return splits


def _make_test(examples: Examples, name: str, options: Options) -> tuple[Examples, Examples]:
    kept, held = hold_out(examples.labels, options.test_fraction, options.split_seed, Purpose.TEST)
    if not len(held):
        raise UserError(f"{name} has one image a class, which leaves none to test on. Add more.")
    log.info(
        "%s has no test split: made a seeded, stratified one from %d of its %d images.",
        *(name, len(held), len(examples)),
    )
    return (
        examples.take(kept, f"the training images of {name}"),
        examples.take(held, f"a test split held out of {name}"),
    )


def _regrouped(
    members: _Arrays, splits: dict[str, Examples], shapes: _Arrays, loaded: dict[str, Split]
) -> tuple[dict[str, Examples], _Arrays, _Arrays]:
    """The examples, shapes and identities of the splits, with the `redrawn` ``members``."""
    parts = [
        (splits[role].rows, splits[role].labels, shapes[role], loaded[role].identities())
        for role in members
    ]
    rows, labels, all_shapes, all_identities = map(np.concatenate, zip(*parts, strict=True))
    splits, shapes, identities = dict(splits), dict(shapes), {}
    for role, chosen in members.items():
        chosen = chosen[np.argsort(rows[chosen])]
        splits[role] = dataclasses.replace(splits[role], rows=rows[chosen], labels=labels[chosen])
        shapes[role], identities[role] = all_shapes[chosen], all_identities[chosen]
    return {role: kept for role, kept in splits.items() if len(kept)}, shapes, identities


def _check_shapes(
    splits: dict[str, Examples], shapes: _Arrays, preprocessing: Preprocessing
) -> None:
    for split, examples in splits.items():
        distinct, first = np.unique(shapes[split], axis=0, return_index=True)
        for shape, row in zip(distinct.tolist(), examples.rows[first], strict=True):
            name = examples.description if len(distinct) == 1 else examples.images.name(row)
            require_fit(shape, preprocessing, name)
    report_resizing(np.concatenate(list(shapes.values())), preprocessing)


def _as_splits(
    splits: dict[str, Examples],
    shapes: _Arrays,
    preprocessing: Preprocessing,
    options: Options,
    identities: _Arrays | None = None,
) -> dict[str, Split]:
    image_bytes = math.prod(preprocessing.shape) * np.dtype(preprocessing.dtype).itemsize
    to_decode = sum(len(e) for e in splits.values() if not _is_ready(e, preprocessing))
    is_large = options.stream is None and to_decode * image_bytes > _LARGE_BYTES
    is_cropped = options.resized_crop and TRAIN in splits
    to_keep = sum(len(e) for split, e in splits.items() if not (is_cropped and split == TRAIN))
    room = room_for_images() - to_keep * image_bytes
    stream = bool(options.stream) or (is_large and room < 0)
    originals = {}
    if is_cropped:
        is_decoded = bool(splits[TRAIN].images.location)
        originals[TRAIN] = Originals(
            splits[TRAIN],
            shapes[TRAIN],
            preprocessing,
            reduce=is_decoded and not options.is_format_1,
            room=room if is_decoded and not stream else 0,
        )
    return {
        split: Split(
            examples,
            preprocessing,
            stream=stream,
            is_large=is_large,
            originals=originals.get(split),
            workers=options.workers,
            identities=(identities or {}).get(split),
        )
        for split, examples in splits.items()
    }


def _is_ready(examples: Examples, preprocessing: Preprocessing) -> bool:
    images = examples.images
    return isinstance(images, ArrayImages) and leaves_unchanged(preprocessing, images.shape)
