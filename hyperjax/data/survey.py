"""A first pass over the examples: which can be read, their shapes and their range of values."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from hyperjax.data.cache import cached
from hyperjax.data.examples import Examples
from hyperjax.data.files import log, some
from hyperjax.data.images import Measures, require_enough_bits
from hyperjax.data.loader import Job
from hyperjax.data.options import Options
from hyperjax.data.preprocessing import (
    Preprocessing,
    require_fit,
    require_known_bands,
    require_sample_rate,
)
from hyperjax.data.scale import Extent, Scale, conventional_scale, given_scale
from hyperjax.errors import UserError

Splits = dict[str, Examples]
# An image's `images.Measures`, as a row of an array. A skipped image has zeros.
_EXTENT = [("kind", "U7"), ("low", float), ("high", float), ("whole", bool)]
_MEASURES = np.dtype([("shape", int, 3), ("extent", _EXTENT), ("is_cut", bool), ("rate", int)])


def survey(splits: Mapping[str, Examples], options: Options) -> Splits:
    """The readable examples, with their shapes, extents and sample rate."""
    readable, corrupt, cut = {}, list[str](), list[tuple[str, float]]()
    rates: dict[int, str] = {}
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
        own_rates, firsts = np.unique(table["rate"][good], return_index=True)
        rates = (
            dict(zip(own_rates.tolist(), map(images.name, rows[good][firsts]), strict=True)) | rates
        )
        extents = list(map(Extent._make, np.unique(found[good]).tolist()))
        readable[role] = dataclasses.replace(
            examples, shapes=shapes, extents=extents, sample_rate=int(own_rates[0])
        ).take(good)
    if corrupt:
        files = "file" if len(corrupt) == 1 else "files"
        log.warning("Skipped %d corrupt %s: %s.", len(corrupt), files, some(corrupt, 10))
    if len(rates) > 1:
        each = (f"{name} has {f'{rate:,} Hz' if rate else 'none'}" for rate, name in rates.items())
        raise UserError(f"The sample rates differ: {some(each)}. Resample them all to one.")
    require_enough_bits(cut, options.dtype, options)
    return readable


def _measures(examples: Examples, skip_corrupt: bool, index: int) -> Measures:
    try:
        return examples.images.measure(examples.rows[index])
    except UserError as error:
        if skip_corrupt:
            return Measures((0, 0, 0), Extent("", 0, 0, False))
        raise UserError(f"{error}\nTo skip such files: --config.data.skip_corrupt") from error


def choose_scale(splits: Sequence[Examples], options: Options) -> Scale:
    if options.dtype == "float32":
        return Scale({})
    if options.pixel_range:
        return given_scale(options.pixel_range, (e for split in splits for e in split.extents))
    return conventional_scale([(e.title, e.extents) for e in splits])


def require_on_scale(examples: Examples, preprocessing: Preprocessing) -> None:
    if preprocessing.dtype == "uint8":
        in_file = bool(examples.images.location)
        preprocessing.scale.require_suited(examples.extents, len(examples), examples.title, in_file)


def require_fitting(splits: Iterable[Examples], geometry: Preprocessing, options: Options) -> None:
    """Refuses shapes that cannot be brought to the model's, and says how many others are."""
    full = geometry.height, geometry.width
    size, total, resized, converted = geometry.content_size or full, 0, 0, 0
    for examples in splits:
        require_sample_rate(examples.sample_rate, geometry, examples.description)
        shapes, first, counts = np.unique(examples.shapes, True, return_counts=True, axis=0)
        for shape, row, count in zip(shapes.tolist(), examples.rows[first], counts, strict=True):
            name = examples.description if len(shapes) == 1 else examples.images.name(row)
            require_fit(shape, geometry, name)
            require_known_bands(shape[2], geometry.channels, options, name)
            total += count
            resized += count * (not geometry.is_series and tuple(shape[:2]) not in (size, full))
            converted += count * (shape[2] != geometry.channels)
    if resized:
        log.info(
            "%d of %d images are resized and centre-cropped to %d×%d (data.image_size).",
            *(resized, total, *size),
        )
    if converted:
        kind = "grey" if geometry.channels == 1 else "colour"
        log.info("%d of %d images are converted to %s.", converted, total, kind)
