"""A generated stand-in for affNIST: rotated, sheared, stretched and moved test images."""

import dataclasses

import numpy as np

from hyperjax.data.examples import Examples
from hyperjax.data.files import log
from hyperjax.data.images import Images, Pixels, shape_of
from hyperjax.data.options import Options, is_series
from hyperjax.data.preprocessing import Preprocessing, fit, shrunk_to_fit
from hyperjax.errors import UserError

PREFIX = "affine:"
CANVAS, _CONTENT = 40, 28
_ROTATION, _SHEAR, _STRETCH = np.deg2rad(20), 0.2, 0.2


def transformed(examples: Examples, options: Options) -> Examples:
    """One random affine transform of each example, on a 40×40 canvas."""
    if options.dtype != "uint8" or is_series(options.layout):
        raise UserError(f"{PREFIX} transforms 8-bit images, not series or floats. Leave it out.")
    if isinstance(examples.targets, Images):
        raise UserError(f"{PREFIX} would move the images away from their targets. Leave it out.")
    description = f"generated affine transforms of {examples.description}"
    log.warning("The test images are %s, not the real affNIST.", description)
    return dataclasses.replace(examples, affine_seed=options.split_seed, description=description)


def warp(original: Pixels, random: np.random.Generator) -> np.ndarray:
    """The transform of one 8-bit image."""
    from scipy import ndimage

    height, width, channels = shape_of(original)
    image = fit(original, Preprocessing(*shrunk_to_fit(height, width, _CONTENT), channels), "")
    turn, shear, taller, wider = 2 * random.random(4) - 1
    cos, sin = np.cos(turn * _ROTATION), np.sin(turn * _ROTATION)
    matrix = (
        np.diag([1 + taller * _STRETCH, 1 + wider * _STRETCH])
        @ np.array([[1, 0], [shear * _SHEAR, 1]])
        @ np.array([[cos, -sin], [sin, cos]])
    )
    ink = np.argwhere(image.any(axis=2)) @ matrix.T
    if not len(ink):
        return np.zeros((CANVAS, CANVAS, image.shape[2]), np.uint8)
    # Any place that keeps all the ink on the canvas is equally likely.
    least, most = -ink.min(axis=0), CANVAS - 1 - ink.max(axis=0)
    shift = least + random.random(2) * (most - least)
    inverse = np.linalg.inv(matrix)
    planes = [
        ndimage.affine_transform(
            plane, inverse, -inverse @ shift, (CANVAS, CANVAS), order=1, mode="grid-constant"
        )
        for plane in np.moveaxis(image, 2, 0)
    ]
    return np.dstack(planes)
