"""What a user hands a trained model, prepared just as a test split is."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperjax.data.decoding import decode, is_cut, report_cut
from hyperjax.data.files import existing, find_images, is_image, user_path, walk
from hyperjax.data.guesses import axes
from hyperjax.data.layout import as_batch, channels_last
from hyperjax.data.numpy_files import is_npy, read_npy
from hyperjax.data.options import DEFAULTS, Options
from hyperjax.data.pixels import as_bytes, extent_of
from hyperjax.data.preprocessing import Preprocessing, fit, require_fit, scale_of
from hyperjax.data.sources.arrays import read_examples
from hyperjax.data.values import require_finite


class Input(NamedTuple):
    """One example for `read_images`, and what the user calls it."""

    name: str
    example: Path | np.ndarray


def read_images(
    images: Any, preprocessing: Preprocessing, options: Options = DEFAULTS
) -> np.ndarray:
    """Examples in the preprocessing's ``dtype`` and ``shape``, behind a batch axis.

    ``images`` is one array with a batch axis, or a sequence of paths, Pillow images and arrays.

    >>> images = [np.ones((60, 80, 3)), np.zeros((28, 28), np.uint8)]
    >>> batch = hj.data.read_images(images, hj.data.Preprocessing(28, 28, 1))
    >>> batch.shape, batch[:, 0, 0, 0].tolist()
    ((2, 28, 28, 1), [255, 0])
    """
    scale = scale_of(preprocessing)
    fitted, seen = [], []
    for pixels, name, in_file in _pieces(images, preprocessing):
        if scale.keeps_values:
            converted = pixels.astype(np.float32)
        else:
            extent = extent_of(pixels, name)
            chosen = scale.range_for(extent, name, in_file)
            seen.append((name, extent, chosen))
            converted = as_bytes(pixels, {extent.kind: chosen})
        fitted += [fit(image, preprocessing, name) for image in converted]
    scale.review(seen)
    return np.array(fitted, preprocessing.dtype).reshape(-1, *preprocessing.shape)


def find_inputs(
    given: str, preprocessing: Preprocessing, options: Options = DEFAULTS
) -> list[Input]:
    """The examples in a file, or in the files of a folder."""
    path = existing(given)
    files = list(walk(path)) if path.is_dir() else []
    if any(map(is_npy, files)) and (preprocessing.is_series or not any(map(is_image, files))):
        return [Input(str(path / file), path / file) for file in files if is_npy(file)]
    if path.suffix.lower() == ".npz":
        batches = {f"{path}:{key}": array for key, array in read_examples(path).items()}
    elif is_npy(path.name) and axes.is_batch((array := read_npy(path)).shape, preprocessing):
        batches = {str(path): array}
    else:
        return [Input(str(file), file) for file in find_images(path)]
    found = []
    for name, batch in batches.items():
        first = _arranged(batch, preprocessing, name)[0]
        require_fit(first.shape, preprocessing, name)
        found += [Input(f"{name}[{index}]", example) for index, example in enumerate(batch)]
    return found


def _pieces(images: Any, preprocessing: Preprocessing) -> Iterator[tuple[np.ndarray, str, bool]]:
    """Batches that each take one range, with their names, and whether they come from files.

    Each image is one, so that its neighbours cannot change how it is read.
    """
    if not hasattr(images, "shape"):
        single = isinstance(images, str) or not isinstance(images, Iterable)
        yield from _listed([images] if single else images, preprocessing)
    elif images.shape[:1] != (0,):
        axes.require_batch(images.shape, preprocessing)
        batch = _arranged(images, preprocessing, "images")
        if preprocessing.pixel_ranges:
            yield from ((image[None], f"images[{i}]", False) for i, image in enumerate(batch))
        else:  # Floats take no range, and format 1 took one for a whole array.
            yield batch, "images", False


def _listed(
    images: Iterable[Any], preprocessing: Preprocessing
) -> Iterator[tuple[np.ndarray, str, bool]]:
    from PIL import Image

    cut = []
    for index, image in enumerate(images):
        is_path = isinstance(image, str | os.PathLike)
        name = str(image) if is_path else f"images[{index}]"
        image = user_path(image) if is_path else image
        if is_path and is_npy(name):
            image = read_npy(image)
        if isinstance(image, Path | Image.Image):
            pixels = decode(image, name)
            require_finite(pixels, name)
            yield pixels[None], name, True
            # A pipe can be read only once.
            if isinstance(image, Path) and image.is_file() and is_cut(image, name):
                cut.append(name)
        else:
            yield _arranged(image, preprocessing, name, is_one=True), name, False
    report_cut(cut)


def _arranged(
    given: Any, preprocessing: Preprocessing, name: str, is_one: bool = False
) -> np.ndarray:
    batch = as_batch([given] if is_one else given, name, preprocessing.layout)
    require_finite(batch[0] if is_one else batch, name)
    return channels_last(batch, axes.for_model(batch.shape, name, preprocessing), name)
