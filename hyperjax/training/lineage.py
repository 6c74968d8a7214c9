"""All the images that a model has learnt from, itself or through the models before it."""

import io
import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from hyperjax import data
from hyperjax.data import Seen, digest, merged
from hyperjax.training.roster import Roster


class Lineage(NamedTuple):
    """The ancestors of a run are its ``init_from`` and its ``teacher``, and theirs.

    ``unrecorded`` has the `mark_of` the source of each run whose images are not known.
    """

    own: tuple[Seen, ...] = ()
    ancestors: tuple[Seen, ...] = ()
    unrecorded: tuple[str, ...] = ()

    @classmethod
    def from_parents(cls, parents: Iterable["Lineage"]) -> "Lineage":
        """Of a run that has not trained yet."""
        parents = list(parents)
        seen = merged([record for parent in parents for record in parent.seen])
        return cls((), seen, tuple(sorted({mark for p in parents for mark in p.unrecorded})))

    @property
    def seen(self) -> tuple[Seen, ...]:
        return self.own + self.ancestors

    def with_own(self, roster: Roster, preprocessing: data.Preprocessing) -> "Lineage":
        own = Seen(preprocessing, roster.training[:, 0], roster.validation[:, 0])
        return self._replace(own=merged([own]))

    def may_hide_seen(self, source: object) -> bool:
        """Whether a run trained on this very source, and does not record on which of its images."""
        return isinstance(source, str) and source != "arrays" and mark_of(source) in self.unrecorded

    def to_bytes(self) -> bytes:
        index = {
            "own": len(self.own),
            "preprocessing": [asdict(record.preprocessing) for record in self.seen],
            "unrecorded": self.unrecorded,
        }
        identities = [part for record in self.seen for part in (record.training, record.validation)]
        content = io.BytesIO()
        np.savez(content, *identities, index=np.frombuffer(json.dumps(index).encode(), np.uint8))
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Lineage":
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as stored:
            index = json.loads(stored["index"].tobytes())
            seen = tuple(
                Seen(data.Preprocessing(**fields), *(stored[f"arr_{2 * i + k}"] for k in (0, 1)))
                for i, fields in enumerate(index["preprocessing"])
            )
        return cls(seen[: index["own"]], seen[index["own"] :], tuple(index["unrecorded"]))


def mark_of(source: str) -> str:
    """Tells a source again without naming it, since an export is passed on."""
    return digest([source])
