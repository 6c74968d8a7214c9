"""A split of a data set, in memory or streamed."""

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from hyperjax.data.cache import cached
from hyperjax.data.examples import ArrayImages, Examples, digest
from hyperjax.data.originals import Originals
from hyperjax.data.parallel import Job, Workers
from hyperjax.data.pixels import as_bytes, extent_of
from hyperjax.data.preprocessing import Preprocessing, fit, leaves_unchanged, scale_of
from hyperjax.data.sampling import Purpose, generator
from hyperjax.errors import UserError

_SAMPLE = 2000


@dataclasses.dataclass(frozen=True)
class _Reader:
    """All that a thread or a process needs to make a split's images."""

    examples: Examples
    preprocessing: Preprocessing
    originals: Originals | None

    def pixels(self, index: int, seed: int | None = None) -> np.ndarray:
        images, row = self.examples.images, self.examples.rows[index]
        if seed is None or self.originals is None:
            return fit(images.read_quickly(row), self.preprocessing, images.name(row))
        random = generator(seed, Purpose.CROP, index)
        return fit(self.originals.read(row), self.preprocessing, images.name(row), random)

    def identity(self, index: int) -> int:
        return _identity(self.pixels(index))

    def identity_of_stored(self, index: int) -> int:
        """`identity`, for images that are not yet on the preprocessing's scale."""
        images, row = self.examples.images, self.examples.rows[index]
        image, name, scale = images.read(row), images.name(row), scale_of(self.preprocessing)
        try:
            if scale.keeps_values:
                image = image.astype(np.float32)
            else:
                extent = extent_of(image, name)
                chosen = scale.range_for(extent, name, bool(images.location))
                image = as_bytes(image, {extent.kind: chosen})
            return _identity(fit(image, self.preprocessing, name))
        except UserError:  # No model with this preprocessing can have been given it.
            return 0


class Split:
    """Labelled examples of one shape. `open_dataset` and `open_evaluation` make these.

    Attributes:
        labels: int32 positions in the class names.
        description: Where the examples come from, in words.
        is_published: Whether the source gives its own splits.

    >>> test = hj.data.open_dataset("sample").test
    >>> len(test), test.name(12)
    (1000, 'x_test[12]')
    >>> [batch.shape for batch in test.batches(np.arange(8).reshape(2, 4))]
    [(4, 28, 28, 1), (4, 28, 28, 1)]
    """

    def __init__(
        self,
        examples: Examples,
        preprocessing: Preprocessing,
        *,
        stream: bool,
        is_large: bool,
        originals: Originals | None,
        workers: int,
        identities: np.ndarray | None = None,
    ) -> None:
        self._examples, self._preprocessing = examples, preprocessing
        self._originals, self._workers = originals, workers
        self.labels: np.ndarray = examples.labels.astype(np.int32)
        self.description: str = examples.description
        self.is_published: bool = examples.is_published
        # A random crop is cut from the original image, so it cannot be made ahead.
        self._is_stream = stream or originals is not None
        # Whether a large split is in memory depends on the machine, so no result may depend on it.
        self._is_large = is_large or self._is_stream
        self._identities = identities
        self._other_identities: dict[Preprocessing, np.ndarray] = {}
        self._decoders = self._new_decoders()
        self._images: np.ndarray | None = None

    @property
    def images(self) -> np.ndarray | None:
        """Every example, in the preprocessing's ``dtype`` and ``shape``; None for a stream."""
        if self._images is None and not self._is_stream:  # Scoring a run needs only one split.
            self._images = self._load()
        return self._images

    def load(self) -> None:
        """Decodes the examples now, unless they are many."""
        if self._images is None and not self._is_large:
            self._images = self._load()

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"<Split of {len(self):,} images: {self.description}>"

    def name(self, index: int) -> str:
        """The file, or the place in an array, that an example comes from."""
        return self._examples.images.name(self._examples.rows[index])

    def batches(self, rows: np.ndarray, seed: int | None = None) -> Iterator[np.ndarray]:
        """Yields ``k`` examples, as in `images`, for each row of indices ``(steps, k)``.

        With a ``seed``, a training split's random resized crops depend on it and on the example's
        index alone, so give each epoch its own. Without one, images are cropped as for evaluation.
        """
        rows = np.asarray(rows)
        if self.images is not None:
            yield from (self.images[row] for row in rows)
            return
        yield from self._decoders.batches(rows, seed)

    def sample(self) -> Iterable[np.ndarray]:
        """Batches to measure statistics on: all the images, or of a large split an even spread."""
        if self._is_large or self.images is None:
            spread = np.linspace(0, len(self) - 1, min(len(self), _SAMPLE))
            return self._new_decoders().batches(spread.round().astype(int)[:, None])
        return np.array_split(self.images, self.images.size // 2**22 + 1)

    def fingerprint(self) -> str:
        """A digest of the labels and pixels, or for a large split of the files' names and sizes."""
        if self._is_large or self.images is None:
            return digest([self.labels, self._examples.images.fingerprint(self._examples.rows)])
        return digest([self.labels, self.images.shape, self.images])

    def identities(self) -> np.ndarray:
        """A uint64 digest of each image as it is scored, whatever its name, place or format."""
        if self._identities is None:
            self._identities = self._identify()
        return self._identities

    def identities_for(self, preprocessing: Preprocessing) -> np.ndarray:
        """`identities` as another model would have them. A generated image has its original's."""
        wanted, images, rows = (
            preprocessing.unnormalised(),
            self._examples.images,
            self._examples.rows,
        )
        if wanted == self._preprocessing.unnormalised() and not images.is_generated:
            return self.identities()
        if wanted not in self._other_identities:
            stored = images.stored
            reader = _Reader(dataclasses.replace(self._examples, images=stored), wanted, None)
            found = functools.partial(self._gather_identities, reader.identity_of_stored)
            subject = ["identities", stored.location, rows, wanted]
            self._other_identities[wanted] = (
                cached(subject, [stored.version(rows)], found) if stored.location else found()
            )
        return self._other_identities[wanted]

    def take(self, which: np.ndarray, description: str) -> "Split":
        """The examples that the mask ``which`` chooses."""
        part = copy.copy(self)
        part._examples, part.description = self._examples.take(which, description), description
        part.labels = self.labels[which]
        if not which.all():
            part._decoders = part._new_decoders()
            part._images = None if self._images is None else self._images[which]
            part._identities = None if self._identities is None else self._identities[which]
            part._other_identities = {key: x[which] for key, x in self._other_identities.items()}
        return part

    def is_drawn_with(self, other: "Split") -> bool:
        """Whether both are parts of one split of their source, which any change divides anew."""
        return self._examples.images is other._examples.images

    def _identify(self) -> np.ndarray:
        def compute() -> np.ndarray:
            if self.images is None:
                return self._gather_identities(self._reader().identity)
            return np.fromiter(map(_identity, self.images), np.uint64, len(self))

        return self._cached("identities", compute) if self._images is None else compute()

    def _gather_identities(self, identity: Callable[[int], int]) -> np.ndarray:
        job = Job(identity, (), np.uint64, self._examples.images.nbytes)
        return Workers(job, self._workers).gather(len(self), "Identifying images")

    def _reader(self, originals: Originals | None = None) -> _Reader:
        return _Reader(self._examples, self._preprocessing, originals)

    def _new_decoders(self) -> Workers:
        """Their processes, if they start any, last as long as they do."""
        pixels, shape = self._reader(self._originals).pixels, self._preprocessing.shape
        files = self._originals.files if self._originals else ()
        job = Job(pixels, shape, self._preprocessing.dtype, self._examples.images.nbytes, files)
        return Workers(job, self._workers)

    def _load(self) -> np.ndarray:
        images, rows, geometry = self._examples.images, self._examples.rows, self._preprocessing
        if isinstance(images, ArrayImages) and leaves_unchanged(geometry, images.shape):
            return np.ascontiguousarray(images.array[rows]).reshape(len(rows), *geometry.shape)
        decoders = self._new_decoders()
        return self._cached("pixels", lambda: decoders.gather(len(rows), "Decoding images"))

    def _cached(self, kind: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        images, rows, geometry = self._examples.images, self._examples.rows, self._preprocessing
        if not images.location:
            return compute()
        sizing = (
            geometry.shape,
            geometry.crop_fraction,
            geometry.content_size,
            geometry.interpolation,
        )
        subject = [kind, images.location, self.description, sizing]
        return cached(subject, [images.version(rows)], compute)


def _identity(image: np.ndarray) -> int:
    digest = hashlib.sha256(str(image.shape).encode() + image.tobytes()).digest()
    return int.from_bytes(digest[:8], "little")
