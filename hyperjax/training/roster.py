"""Which examples a run trained, validated and tested on, known by their pixels."""

import collections
import io
from typing import NamedTuple

import numpy as np

from hyperjax.data import Dataset, Split


class Roster(NamedTuple):
    """For each split, uint64 ``(examples, 2)``: each image's identity and its label, in order."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset) -> "Roster":
        return cls(entries(dataset.train), entries(dataset.validation), entries(dataset.test))

    @classmethod
    def from_bytes(cls, content: bytes) -> "Roster":
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as stored:
            return cls(*(stored[split] for split in cls._fields))

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **self._asdict())
        return content.getvalue()

    def members(self, role: str, split: Split) -> np.ndarray:
        """A mask of the examples that had that role. Of copies, only as many as had it."""
        left = collections.Counter(map(tuple, getattr(self, role).tolist()))
        mask = np.zeros(len(split), bool)
        for index, entry in enumerate(map(tuple, entries(split).tolist())):
            if left[entry]:
                left[entry] -= 1
                mask[index] = True
        return mask


def entries(split: Split | None) -> np.ndarray:
    if split is None:
        return np.empty((0, 2), np.uint64)
    return np.stack([split.identities(), split.labels.astype(np.uint64)], 1)
