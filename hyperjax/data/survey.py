"""A first pass over the images, which finds their sizes, their scale and the corrupt ones."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from hyperjax.data.cache import cached
from hyperjax.data.decoding import report_cut
from hyperjax.data.examples import TRAIN, Examples, Images
from hyperjax.data.guesses.scale import Found, Scale, decide
from hyperjax.data.messages import log, some
from hyperjax.data.options import Options
from hyperjax.data.parallel import Job, Workers
from hyperjax.data.pixels import KINDS, Extent, merged
from hyperjax.data.preprocessing import Preprocessing, shrunk_to_fit
from hyperjax.errors import UserError

_COLUMNS = 8  # An image's shape, whether it is cut to 8 bits, then its extent.


def survey(
    splits: dict[str, Examples], options: Options, scale: Scale | None = None, foreign: str = ""
) -> tuple[dict[str, Examples], dict[str, np.ndarray], Scale]:
    """Each split's readable examples, converted, their shapes ``(examples, 3)``, and the scale.

    Unless it is given, the ``scale`` is decided here, by all splits but the ``foreign`` one.
    """
    readable, shapes, found, corrupt = {}, {}, {}, []
    for split, examples in splits.items():
        measured, extents = _measure(examples, options)
        good = measured[:, 0] > 0
        images = examples.images
        corrupt += [images.name(row) for row in examples.rows[~good]]
        if not good.any():
            raise UserError(f"No image of {examples.description} can be read: {some(corrupt)}.")
        readable[split], shapes[split] = examples.take(good), measured[good]
        found[split] = Found(images.title or examples.description, extents, bool(images.location))
    if corrupt:
        files = "file" if len(corrupt) == 1 else "files"
        log.warning("Skipped %d corrupt %s: %s.", len(corrupt), files, some(corrupt, 10))
    if scale is None:
        others = [found[split] for split in found if split not in (TRAIN, foreign)]
        scale = decide([found[TRAIN], *others], options)
    return _converted(readable, found, scale), shapes, scale


def _converted(
    splits: dict[str, Examples], found: Mapping[str, Found], scale: Scale
) -> dict[str, Examples]:
    # Held-out splits go on sharing their images, and an array is looked at and converted once.
    parts: dict[Images, list[Found]] = {}
    for split, examples in splits.items():
        parts.setdefault(examples.images, []).append(found[split])
    converted = {}
    for images, shares in parts.items():
        if scale.keeps_values:
            converted[images] = images.as_floats()
            continue
        whole = shares[0]._replace(extents=merged(e for share in shares for e in share.extents))
        converted[images] = images.as_bytes(scale.ranges_for(whole))
    return {
        split: dataclasses.replace(examples, images=converted[examples.images])
        for split, examples in splits.items()
    }


def _measure(examples: Examples, options: Options) -> tuple[np.ndarray, list[Extent]]:
    """Each image's height, width and channels, or zeros if it is skipped; and the extents."""
    images, rows = examples.images, examples.rows
    if images.shape:
        return np.broadcast_to(images.shape, (len(rows), 3)), merged(images.extents(rows))

    measure = functools.partial(_row_of_table, examples, options.skip_corrupt)
    job = Job(measure, (_COLUMNS,), float, images.nbytes)
    table = cached(
        ["shapes", images.location, examples.description],
        [_COLUMNS, images.version(rows)],
        lambda: Workers(job, options.workers).gather(len(rows), "Checking images"),
    )
    for index in np.flatnonzero(table[:, 0] == 0).tolist():  # An earlier run may have skipped them.
        table[index] = measure(index)
    report_cut([images.name(row) for row in rows[table[:, 3] > 0]])
    distinct = np.unique(table[table[:, 0] > 0, 4:], axis=0).tolist()
    extents = (
        Extent(KINDS[int(kind)], low, high, bool(whole)) for kind, low, high, whole in distinct
    )
    return table[:, :3].astype(np.int32), merged(extents)


def _row_of_table(examples: Examples, skip_corrupt: bool, index: int) -> tuple[float, ...]:
    try:
        shape, (kind, low, high, whole), is_cut = examples.images.measure(examples.rows[index])
    except UserError as error:
        if skip_corrupt:
            return (0,) * _COLUMNS
        raise UserError(f"{error}\nTo skip such files: --config.data.skip_corrupt") from error
    return *shape, is_cut, KINDS.index(kind), low, high, whole


def choose_geometry(shapes: np.ndarray, scale: Scale, options: Options) -> Preprocessing:
    """The size, channels and scale for a model that trains on images of these ``shapes``."""
    if options.image_size:
        height, width = options.image_size[0], options.image_size[-1]
    else:
        sizes, counts = np.unique(shapes[:, :2], axis=0, return_counts=True)
        height, width = sizes[counts.argmax()].tolist()
    channels = options.channels or int(shapes[:, 2].max())
    content_size: tuple[int, ...] = ()
    if options.canvas:
        content_size = shrunk_to_fit(height, width, options.canvas)
        height = width = options.canvas
    return Preprocessing(
        height,
        width,
        channels,
        crop_fraction=options.crop_fraction,
        content_size=content_size,
        pixel_ranges=tuple((kind, *limits) for kind, limits in scale.ranges.items()),
        clips=scale.is_given,
        layout=options.layout,
        dtype=options.dtype,
        interpolation=options.interpolation or "bilinear",
    )


def report_resizing(shapes: np.ndarray, preprocessing: Preprocessing) -> None:
    full = preprocessing.height, preprocessing.width
    size = preprocessing.content_size or full
    resized = (shapes[:, :2] != size).any(axis=1) & (shapes[:, :2] != full).any(axis=1)
    if resized.any():
        log.info(
            "%d of %d images are resized and centre-cropped to %d×%d (data.image_size).",
            *(resized.sum(), len(shapes), *size),
        )
    if converted := np.count_nonzero(shapes[:, 2] != preprocessing.channels):
        kind = "grey" if preprocessing.channels == 1 else "colour"
        log.info("%d of %d images are converted to %s.", converted, len(shapes), kind)
