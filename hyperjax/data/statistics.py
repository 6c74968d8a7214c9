"""What training's inputs and targets measure: their means, deviations and ranges."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from hyperjax.data.examples import RECONSTRUCTION, REGRESSION
from hyperjax.data.files import log, user_path
from hyperjax.data.loader import Split
from hyperjax.data.options import PUBLISHED_STATISTICS, Options
from hyperjax.data.preprocessing import Preprocessing
from hyperjax.data.targets import Targets
from hyperjax.errors import UserError


def given_statistics(source: str, channels: int, options: Options) -> dict[str, tuple[float, ...]]:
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


def with_statistics(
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


def measured_targets(targets: Targets, train: Split) -> Targets:
    """With the offset and the scale of values, or of unscaled floats."""
    if targets.kind == REGRESSION:
        values = train.targets.astype(np.float64)
        deviations = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)  # A constant has none.
        return Targets(REGRESSION, tuple(values.mean(0).tolist()), tuple(deviations.tolist()))
    if targets.kind != RECONSTRUCTION or train.preprocessing.dtype == "uint8":
        return targets
    low, high, *_ = _spread((train.paired or train).sample())
    scale = np.where(low < high, high - low, 1)
    return dataclasses.replace(targets, offset=low.tolist(), scale=scale.tolist())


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
