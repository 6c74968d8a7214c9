"""Held-out splits: stratified, seeded, and free of what training uses or has used."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hyperjax.data.examples import TEST, TRAIN, VALIDATION, Examples, Source, use_validation_as_test
from hyperjax.data.files import log
from hyperjax.data.loader import Purpose, Split, generator, permutation
from hyperjax.data.options import Options
from hyperjax.data.preprocessing import Preprocessing
from hyperjax.errors import UserError


def three_splits(source: Source, options: Options, needs_test: bool) -> dict[str, Examples]:
    """The source's own splits, and those that it lacks, held out of training by label alone."""
    splits, name, seed = dict(source.splits), source.name, options.split_seed
    if len(splits) == 1:
        splits = {TRAIN: splits.popitem()[1]}
    if TRAIN not in splits:
        raise UserError(f"{name} has validation and test splits, but no training split.")
    if needs_test and options.test_on_validation:
        use_validation_as_test(splits, name)
    train = splits[TRAIN]
    if needs_test and TEST not in splits:
        kept, held = _hold_out(train.labels, options.test_fraction, seed, Purpose.TEST)
        if not len(held):
            raise UserError(
                f"{name} has one image a class, which leaves none to test on. Add more."
            )
        log.info(
            "%s has no test split: made a seeded, stratified one from %d of its %d images.",
            *(name, len(held), len(train)),
        )
        splits[TEST] = train.take(held, f"a test split held out of {name}")
        train = train.take(kept, f"the training images of {name}")
    fraction = 0 if VALIDATION in splits else options.validation_fraction
    kept, held = _hold_out(train.labels, fraction, seed, Purpose.TRAINING, options.per_class)
    splits[TRAIN] = train.take(kept)
    if len(held):
        splits[VALIDATION] = train.take(held, f"a validation split held out of {name}")
    if len(kept) + len(held) < len(train):
        log.info("Training on a seeded subset of at most %d images a class.", options.per_class)
    return splits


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
        mask |= np.isin(split.identities(preprocessing), used)
        if split.preprocessing.shape == preprocessing.shape:  # A copy may have another bit depth.
            mask |= np.isin(split.identities(), used)
    return mask


def redrawn(
    splits: Mapping[str, Split], ancestors: Sequence[Seen], options: Options
) -> dict[str, tuple[Examples, np.ndarray]]:
    """Mends the splits that were drawn by label alone, so that nothing in them is seen.

    Copies of an image go to one side, and what ``ancestors`` have seen goes to training. The result
    holds the examples and identities of each of those splits, and is empty if nothing moves. A
    split that cannot be mended stays as it is.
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
        held = _hold_out_groups(
            labels[pool],
            identities[pool],
            preferred=roles[pool] == role,
            barred=seen[pool],
            counts=np.bincount(labels[before == role], minlength=labels.max() + 1),
            seed=options.split_seed,
            purpose=Purpose.TEST if role == TEST else Purpose.TRAINING,
        )
        if held.any():
            roles[roles == role] = TRAIN
            roles[pool[held]] = role
    if np.array_equal(roles, before):
        return {}
    log.info("Drew the held-out images again, to keep out those that training uses or has used.")
    rows = np.concatenate([split.examples.rows for split in drawn.values()])
    shapes = np.concatenate([split.examples.shapes for split in drawn.values()])
    mended = {}
    for role, split in drawn.items():
        own = np.flatnonzero(roles == role)
        if role == TRAIN:
            seed = options.split_seed
            own = own[_hold_out(labels[own], 0, seed, Purpose.TRAINING, options.per_class)[0]]
        own = own[np.argsort(rows[own])]
        examples = dataclasses.replace(split.examples, rows=rows, labels=labels, shapes=shapes)
        mended[role] = examples.take(own), identities[own]
    return mended


def _hold_out(
    labels: np.ndarray, fraction: float, seed: int, purpose: Purpose, per_class: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The positions to keep, and those of a stratified ``fraction`` to hold out.

    A class of two or more has an example on each side. With ``per_class``, that many are kept, and
    the fraction is one of that number. What happens to a class does not depend on the others.
    """
    kept, held = [], []
    for members in _by_class(labels, np.arange(len(labels))):
        members = members[permutation(len(members), generator(seed, purpose))]
        size = min(len(members), per_class or len(members))
        count = min(max(round(fraction * size), 1), len(members) - 1) if fraction else 0
        held.append(members[:count])
        kept.append(members[count : count + size])
    return np.sort(np.concatenate(kept)), np.sort(np.concatenate(held))


def _hold_out_groups(
    labels: np.ndarray,
    groups: np.ndarray,
    *,
    preferred: np.ndarray,
    barred: np.ndarray,
    counts: np.ndarray,
    seed: int,
    purpose: Purpose,
) -> np.ndarray:
    """A mask of whole ``groups`` to hold out, with up to ``counts`` examples of each class.

    Groups with a ``preferred`` example come first, and those with a ``barred`` one never. A class
    keeps at least one group. Where none fits in its count, it gives its smallest.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_barred = np.bincount(group_of, barred) > 0
    is_whole = np.array_equal(preferred, np.isin(group_of, group_of[preferred]))
    if is_whole and not barred[preferred].any() and preferred.sum() == counts.sum():
        return preferred
    order = permutation(len(labels), generator(seed, purpose))
    order = order[np.argsort(~preferred[order], kind="stable")]
    # A group may have several labels. It counts under that of its first example.
    firsts = order[np.sort(np.unique(group_of[order], return_index=True)[1])]
    held = []
    for members in _by_class(labels, firsts):
        room, candidates = counts[labels[members[0]]], group_of[members]
        allowed, chosen = candidates[~is_barred[candidates]], []
        for group, size in zip(allowed.tolist(), sizes[allowed].tolist(), strict=True):
            if size <= room:
                chosen.append(group)
                room -= size
        if room and len(allowed) and not chosen:
            chosen = [allowed[sizes[allowed].argmin()]]
        held += chosen[: len(candidates) - 1]
    return np.isin(group_of, held)


def _by_class(labels: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """The ``positions`` of each class, in the order that they had."""
    positions = positions[np.argsort(labels[positions], kind="stable")]
    return np.split(positions, np.flatnonzero(np.diff(labels[positions])) + 1)
