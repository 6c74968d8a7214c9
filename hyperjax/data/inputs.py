"""What a user hands a trained model, prepared just as a test split is."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperjax.data.arrays import RGBA, as_batch, channels_last, is_npy, layout_of, read_npy
from hyperjax.data.files import (
    existing,
    find_images,
    is_image,
    is_recording,
    only_images,
    some,
    user_path,
    walk,
)
from hyperjax.data.images import (
    content_of,
    decode,
    is_deep_colour,
    read_recording,
    require_enough_bits,
    upright,
)
from hyperjax.data.options import DEFAULTS, Options
from hyperjax.data.preprocessing import (
    Preprocessing,
    fit,
    require_fit,
    require_known_bands,
    require_sample_rate,
    scaled,
)
from hyperjax.data.scale import Extent
from hyperjax.data.sources.arrays import read_examples
from hyperjax.errors import UserError


class Input(NamedTuple):
    """One example for `read_images`, and what the user calls it."""

    name: str
    example: Path | np.ndarray


def read_images(
    images: Any, preprocessing: Preprocessing, options: Options = DEFAULTS
) -> np.ndarray:
    """Examples in the preprocessing's ``dtype`` and ``shape``, behind a batch axis.

    ``images`` is one array with a batch axis, or a sequence of paths, Pillow images and arrays.
    The ``layout`` and ``pixel_range`` of ``options`` describe them, if they differ from training's.
    An array's last band is alpha only with ``alpha`` or ``channels``, as in `open_dataset`.
    Series of different lengths come back as an array of arrays.

    >>> images = [np.ones((60, 80, 3)), np.zeros((28, 28), np.uint8)]
    >>> batch = hj.data.read_images(images, hj.data.Preprocessing(28, 28, 1))
    >>> batch.shape, batch[:, 0, 0, 0].tolist()
    ((2, 28, 28, 1), [255, 0])
    """
    preprocessing = preprocessing.described_by(options)
    fitted, found = [], dict[bool, list[tuple[str, Extent, int]]]()
    for batch, name, in_file in _batches(images, preprocessing, options):
        extent = Extent.of(batch)
        found.setdefault(in_file, []).append((name, extent, len(batch)))
        converted = np.asarray(scaled(batch, preprocessing, name, None if in_file else extent))
        fitted += [fit(image, preprocessing, name) for image in converted]
    if preprocessing.dtype == "uint8":
        for in_file, members in found.items():
            names, extents, counts = zip(*members, strict=True)
            preprocessing.scale.require_suited(extents, sum(counts), some(names), in_file)
    if preprocessing.buckets:
        return np.fromiter(fitted, object, len(fitted))
    return np.array(fitted, preprocessing.dtype).reshape(-1, *preprocessing.shape)


def find_inputs(
    given: str, preprocessing: Preprocessing, options: Options = DEFAULTS
) -> list[Input]:
    """The examples in a file, or in the files of a folder."""
    path, preprocessing = existing(given), preprocessing.described_by(options)
    files = list(walk(path)) if path.is_dir() else []
    if preprocessing.is_series and (recordings := only_images(path, files, recordings=True)):
        return [Input(str(path / file), path / file) for file in recordings]
    if any(map(is_npy, files)) and (preprocessing.is_series or not any(map(is_image, files))):
        return [Input(str(path / file), path / file) for file in files if is_npy(file)]
    if path.suffix.lower() == ".npz":
        batches = {f"{path}:{key}": array for key, array in read_examples(path).items()}
    elif is_npy(path.name) and _is_batch((array := read_npy(path)).shape, preprocessing):
        batches = {str(path): array}
    else:
        return [Input(str(file), file) for file in find_images(path)]
    found = []
    for name, batch in batches.items():
        _arranged(batch, preprocessing, options, name)  # Refused once, and not for each example.
        found += [Input(f"{name}[{index}]", example) for index, example in enumerate(batch)]
    return found


def _is_batch(shape: tuple[int, ...], preprocessing: Preprocessing) -> bool:
    """Whether a file's array holds many of a model's examples, and not one."""
    if len(shape) != 3:
        return len(shape) > 3
    if preprocessing.layout:
        return len(preprocessing.layout) == 3
    return preprocessing.channels == 1 and shape[2] > RGBA


def _batches(
    images: Any, preprocessing: Preprocessing, options: Options
) -> Iterator[tuple[np.ndarray, str, bool]]:
    """Each array or file with channels last, its name, and whether it is an image file."""
    from PIL import Image

    if hasattr(images, "shape") and getattr(images, "dtype", None) != np.dtype(object):
        if len(images.shape) == 3 and images.shape[2] <= RGBA and len(preprocessing.layout) != 3:
            raise UserError(
                f"It is ambiguous whether an array of shape {images.shape} is one image or a batch "
                "of narrow grey ones. Put one image in a list."
            )
        if images.shape[:1] != (0,):
            yield _arranged(images, preprocessing, options, "images"), "images", False
        return
    cut, is_single = [], isinstance(images, str) or not isinstance(images, Iterable)
    for index, image in enumerate([images] if is_single else images):
        is_path = isinstance(image, str | os.PathLike)
        name = str(image) if is_path else f"images[{index}]"
        if isinstance(image, Image.Image):
            yield upright(image, name)[None], name, True
        elif is_path and is_recording(name):
            samples, rate = read_recording(user_path(image))
            require_sample_rate(rate, preprocessing, name)
            yield samples[None], name, True
        elif is_path and not is_npy(name):
            content = content_of(user_path(image))
            pixels = np.asarray(decode(content, name))
            if is_deep_colour(content, name):
                cut.append((name, pixels.max()))
            yield pixels[None], name, True
        else:
            array = read_npy(user_path(image)) if is_path else image
            yield _arranged(array, preprocessing, options, name, is_one=True), name, False
    require_enough_bits(cut, preprocessing.dtype, options)


def _arranged(
    given: Any, preprocessing: Preprocessing, options: Options, name: str, is_one: bool = False
) -> np.ndarray:
    """A batch with channels last, which can be brought to the model's shape."""
    batch = as_batch(given, name, preprocessing.layout, is_one)
    batch = channels_last(batch, _layout(batch.shape, preprocessing, options, name), name)
    require_fit(batch.shape[1:], preprocessing, name)
    require_known_bands(batch.shape[3], preprocessing.channels, options, name)
    return batch


def _layout(
    shape: tuple[int, ...], preprocessing: Preprocessing, options: Options, name: str
) -> str:
    """The run's own layout, unless only another one fits."""
    layout, channels = preprocessing.layout, preprocessing.channels
    fits = len(layout) == len(shape) and ("C" not in layout or shape[layout.index("C")] == channels)
    if fits or preprocessing.is_series:
        return layout
    if len(shape) == 4 and shape[3] == channels and (layout or channels not in (1, 3)):
        return "NHWC"
    if len(shape) == 4 and shape[1] == channels and shape[3] > RGBA:
        return "NCHW"
    return layout_of(shape, name, options.allow_ambiguous)
