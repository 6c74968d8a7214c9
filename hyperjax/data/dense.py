"""Masks and target images. Each takes the way of its input: the same crop, at the same size."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hyperjax.data import masks
from hyperjax.data.cache import cached
from hyperjax.data.examples import SEGMENTATION, TRAIN, Examples
from hyperjax.data.loader import Job, Reader
from hyperjax.data.options import Options
from hyperjax.data.preprocessing import Preprocessing
from hyperjax.data.scale import BYTE
from hyperjax.data.survey import Splits, choose_scale, require_fitting, require_on_scale, survey
from hyperjax.data.targets import Targets
from hyperjax.errors import UserError


def survey_targets(splits: Splits, options: Options) -> tuple[Splits, Splits]:
    """The surveyed ``splits`` less the examples whose target is corrupt, and those targets."""
    found = survey({r: e.of_targets() for r, e in splits.items() if e.targets is not None}, options)
    splits = splits | {r: splits[r].take(np.isin(splits[r].rows, e.rows)) for r, e in found.items()}
    for role, targets in found.items():
        inputs = splits[role]
        for index in np.flatnonzero((inputs.shapes[:, :2] != targets.shapes[:, :2]).any(1))[:1]:
            row = inputs.rows[index]
            ours, theirs = ("×".join(map(str, e.shapes[index, :2])) for e in (inputs, targets))
            raise UserError(
                f"{inputs.images.name(row)} is {ours}, but its target {targets.images.name(row)} "
                f"is {theirs}. Give both one size."
            )
    return splits, found


def choose_classes(found: Splits, names: Sequence[str], source: str, options: Options) -> Targets:
    """The classes of a new run's masks."""
    values = []
    for examples in found.values():
        job = Job(
            masks.Values(examples), np.dtype((np.int32, masks.Values.LENGTH)), options.workers
        )
        gather = partial(job.gather, examples, "Checking masks")
        values.append(np.unique(cached(examples, "values", gather)))
    chosen = masks.class_values(np.concatenate(values), names, options.ignore_index, source)
    return Targets(SEGMENTATION, mask_values=tuple(chosen))


def choose_range(targets: Targets, found: Splits, options: Options) -> Targets:
    """The black and the white of a new run's target images, if they are kept as bytes."""
    if options.dtype != "uint8":
        return targets
    scale = choose_scale([found[TRAIN], *(e for r, e in found.items() if r != TRAIN)], options)
    own = {scale.ranges[extent.kind] for extent in found[TRAIN].extents}
    black, white = own.pop() if len(own) == 1 else BYTE
    ranges = tuple((kind, *limits) for kind, limits in scale.ranges.items())
    fields: Any = {"pixel_ranges": ranges, "clips": scale.clips}
    return dataclasses.replace(targets, offset=(black,), scale=(white - black,), **fields)


def geometry_of(targets: Targets, channels: int, inputs: Preprocessing) -> Preprocessing:
    if targets.kind == SEGMENTATION:
        fields: Any = {"channels": 1, "dtype": "uint8", "interpolation": "nearest"}
        fields |= {"pixel_ranges": Preprocessing.pixel_ranges, "clips": False}
    else:
        fields = {
            "channels": channels,
            "pixel_ranges": targets.pixel_ranges,
            "clips": targets.clips,
        }
    return dataclasses.replace(inputs.unnormalised(), **fields)


def require_readable_as(
    found: Splits, targets: Targets, geometry: Preprocessing, options: Options
) -> None:
    """Whether target images can be brought to their ``geometry``. Any mask can."""
    if targets.kind != SEGMENTATION:
        require_fitting(found.values(), geometry, options)
        for examples in found.values():
            require_on_scale(examples, geometry)


def reader_beside(
    inputs: Reader, targets: Targets, geometry: Preprocessing, options: Options
) -> Reader:
    """Reads the targets of ``inputs``. A random crop depends only on the size, and so is theirs."""
    examples: Examples = inputs.examples.of_targets()
    if targets.kind == SEGMENTATION:
        positions = masks.Positions(examples.images, targets.mask_values, options.ignore_index)
        examples = dataclasses.replace(examples, images=positions)
    return Reader(examples, geometry, inputs.factors)
