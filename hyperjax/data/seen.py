"""The images that models were trained or validated on, and splits that keep them out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hyperjax.data.examples import TEST, TRAIN, VALIDATION
from hyperjax.data.options import Options
from hyperjax.data.preprocessing import Preprocessing
from hyperjax.data.sampling import Purpose, hold_out, hold_out_groups
from hyperjax.data.split import Split

_PURPOSES = {TEST: Purpose.TEST, VALIDATION: Purpose.TRAINING}


class Seen(NamedTuple):
    """`Split.identities` of the images that were used, as ``preprocessing`` made them."""

    preprocessing: Preprocessing
    training: np.ndarray
    validation: np.ndarray


def merged(records: Sequence[Seen]) -> tuple[Seen, ...]:
    """One record for each way of making pixels, with no image twice."""
    alike: dict[Preprocessing, list[Seen]] = {}
    for record in records:
        alike.setdefault(record.preprocessing.unnormalised(), []).append(record)
    return tuple(
        Seen(
            preprocessing,
            np.unique(np.concatenate([record.training for record in group])),
            np.unique(np.concatenate([record.validation for record in group])),
        )
        for preprocessing, group in alike.items()
    )


def is_seen(split: Split, records: Sequence[Seen], role: str) -> np.ndarray:
    """A mask of the images that cannot serve in that role, under any label.

    An image that only ever chose an epoch may do so again, but it tests nothing.
    """
    mask = np.zeros(len(split), bool)
    for preprocessing, training, validation in records:
        used = np.concatenate([training, validation]) if role == TEST else training
        mask |= np.isin(split.identities_for(preprocessing), used)
    return mask


def redrawn(
    splits: Mapping[str, Split], ancestors: Sequence[Seen], options: Options
) -> dict[str, np.ndarray]:
    """Mends the splits that were drawn by label alone, so that nothing in them is seen.

    Copies of an image go to one side, and what ``ancestors`` have seen goes to training. The result
    holds each of those splits as positions in their concatenation, in the order of its own keys.
    It is empty if nothing moves. A split that cannot be mended stays as it is.
    """
    train = splits[TRAIN]
    drawn = {role: split for role, split in splits.items() if split.is_drawn_with(train)}
    if len(drawn) == 1:
        return {}
    before = np.repeat(list(drawn), list(map(len, drawn.values())))
    roles = before.copy()
    labels = np.concatenate([split.labels for split in drawn.values()])
    identities = np.concatenate([split.identities() for split in drawn.values()])
    for role in (role for role in (TEST, VALIDATION) if role in drawn):
        seen = np.concatenate([is_seen(split, ancestors, role) for split in drawn.values()])
        if VALIDATION in splits and VALIDATION not in drawn:
            seen |= np.isin(identities, splits[VALIDATION].identities())
        pool = np.flatnonzero((roles != TEST) | (role == TEST))
        held = hold_out_groups(
            labels[pool],
            identities[pool],
            preferred=roles[pool] == role,
            barred=seen[pool],
            counts=np.bincount(labels[before == role], minlength=labels.max() + 1),
            seed=options.split_seed,
            purpose=_PURPOSES[role],
        )
        if held.any():
            roles[roles == role] = TRAIN
            roles[pool[held]] = role
    if np.array_equal(roles, before):
        return {}
    members = {role: np.flatnonzero(roles == role) for role in drawn}
    training = members[TRAIN]
    kept, _ = hold_out(labels[training], 0, options.split_seed, Purpose.TRAINING, options.per_class)
    return members | {TRAIN: training[kept]}
