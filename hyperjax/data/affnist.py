"""A generated stand-in for affNIST: rotated, sheared, stretched and moved test images."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from hyperjax.data.examples import Examples, Images, digest
from hyperjax.data.layout import is_series
from hyperjax.data.messages import log
from hyperjax.data.options import Options
from hyperjax.data.pixels import Extent, Measures, Range
from hyperjax.data.preprocessing import Preprocessing, fit, shrunk_to_fit
from hyperjax.data.sampling import Purpose, generator
from hyperjax.errors import UserError

PREFIX = "affine:"
_CANVAS, _CONTENT = 40, 28
_ROTATION, _SHEAR, _STRETCH = np.deg2rad(20), 0.2, 0.2


def transformed(examples: Examples, options: Options) -> Examples:
    """One random affine transform of each example, on a 40×40 canvas."""
    if options.dtype != "uint8" or is_series(options.layout):
        raise UserError(f"{PREFIX} transforms 8-bit images, not series or floats. Leave it out.")
    description = f"generated affine transforms of {examples.description}"
    log.warning("The test images are %s, not the real affNIST.", description)
    images = _Transformed(examples.images, options.split_seed)
    return dataclasses.replace(examples, images=images, description=description)


class _Transformed(Images):
    is_generated = True

    def __init__(self, originals: Images, seed: int) -> None:
        self._originals, self._seed, self.nbytes = originals, seed, originals.nbytes
        self.origin = originals
        self.shape = originals.shape and (_CANVAS, _CANVAS, originals.shape[2])
        self.location = originals.location and PREFIX + originals.location

    def read(self, row: int) -> np.ndarray:
        image = self._originals.read(row)
        height, width, channels = image.shape
        small = Preprocessing(*shrunk_to_fit(height, width, _CONTENT), channels)
        return _warp(fit(image, small, self.name(row)), generator(self._seed, Purpose.AFFINE, row))

    def name(self, row: int) -> str:
        return PREFIX + self._originals.name(row)

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest([self._seed, rows, self._originals.fingerprint(rows)])

    def version(self, rows: np.ndarray) -> str:
        return digest([self._seed, rows, self._originals.version(rows)])

    def measure(self, row: int) -> Measures:
        original = self._originals.measure(row)
        return original._replace(shape=(_CANVAS, _CANVAS, original.shape[2]))

    def extents(self, rows: np.ndarray) -> Iterator[Extent]:
        return self._originals.extents(rows)

    def as_bytes(self, ranges: Mapping[str, Range]) -> Images:
        return _Transformed(self._originals.as_bytes(ranges), self._seed)


def _warp(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    from scipy import ndimage

    turn, shear, taller, wider = 2 * random.random(4) - 1
    cos, sin = np.cos(turn * _ROTATION), np.sin(turn * _ROTATION)
    matrix = (
        np.diag([1 + taller * _STRETCH, 1 + wider * _STRETCH])
        @ np.array([[1, 0], [shear * _SHEAR, 1]])
        @ np.array([[cos, -sin], [sin, cos]])
    )
    ink = np.argwhere(image.any(axis=2)) @ matrix.T
    if not len(ink):
        return np.zeros((_CANVAS, _CANVAS, image.shape[2]), np.uint8)
    # Any place that keeps all the ink on the canvas is equally likely.
    least, most = -ink.min(axis=0), _CANVAS - 1 - ink.max(axis=0)
    shift = least + random.random(2) * (most - least)
    inverse = np.linalg.inv(matrix)
    planes = [
        ndimage.affine_transform(
            plane, inverse, -inverse @ shift, (_CANVAS, _CANVAS), order=1, mode="grid-constant"
        )
        for plane in np.moveaxis(image, 2, 0)
    ]
    return np.dstack(planes)
