"""Seeded orders and stratified samples."""

import enum

import numpy as np


class Purpose(enum.IntEnum):
    """Keeps apart the random numbers that one seed gives. Stored runs depend on these values."""

    ORDER = 0
    TEST = 1
    TRAINING = 2
    CROP = 3
    AFFINE = 4


def generator(seed: int, purpose: Purpose, index: int = 0) -> np.random.Generator:
    # A spawn key is hashed apart from the seed, so no two (seed, index) pairs share a stream.
    sequence = np.random.SeedSequence(int(seed) % 2**128, spawn_key=(purpose, int(index)))
    return np.random.default_rng(sequence)


def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    """The order of an epoch: a permutation that depends on these three numbers alone.

    >>> sorted(hj.data.epoch_order(4, seed=0, epoch=7).tolist())
    [0, 1, 2, 3]
    """
    return _permutation(examples, generator(seed, Purpose.ORDER, epoch))


def hold_out(
    labels: np.ndarray, fraction: float, seed: int, purpose: Purpose, per_class: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The positions to keep, and those of a stratified ``fraction`` to hold out.

    A class of two or more has an example on each side. With ``per_class``, that many are kept, and
    the fraction is one of that number. What happens to a class does not depend on the others.
    """
    kept, held = [], []
    for members in _by_class(labels, np.arange(len(labels))):
        members = members[_permutation(len(members), generator(seed, purpose))]
        size = min(len(members), per_class or len(members))
        count = min(max(round(fraction * size), 1), len(members) - 1) if fraction else 0
        held.append(members[:count])
        kept.append(members[count : count + size])
    return np.sort(np.concatenate(kept)), np.sort(np.concatenate(held))


def hold_out_groups(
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
    order = _permutation(len(labels), generator(seed, purpose))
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


def _permutation(count: int, random: np.random.Generator) -> np.ndarray:
    # NumPy promises the same raw bits in every version, but not the same `permutation`.
    return np.argsort(random.bit_generator.random_raw(count), kind="stable")
