"""From a stored image of any type and size to a model's input."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.random import Generator

from hyperjax.data.images import Pixels, shape_of, upright
from hyperjax.data.options import Options, is_series
from hyperjax.data.scale import BYTE, Extent, Scale, given_scale
from hyperjax.errors import UserError

Array = TypeVar("Array", np.ndarray, jax.Array)
Box = tuple[float, float, float, float]  # Left, top, right, bottom.
_LEAST_AREA, _MOST_STRETCH = 0.08, 4 / 3  # Of a random crop.
_MOST_BUCKETS = 4
_PLOT_SIZE, _MARGIN = (128, 96), 3
_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """What a model's inputs look like. Every field is a plain JSON value.

    An image is resized until it covers ``height × width``, and its centre is cut out. A series has
    ``width`` steps and a ``height`` of 1, and is never resized.

    Attributes:
        mean: One number, or one a channel, for pixels in [0, 1], or for unscaled floats.
        std: Likewise.
        crop_fraction: Below 1, only that much of the centre is kept.
        content_size: If given, the image is brought to this height and width instead, and centred
            on black. An image that already has the full size is taken as it is.
        pixel_ranges: For each kind of number in the training data, its name and the values of
            black and white. Unscaled float32 has none.
        clips: ``data.pixel_range`` gave those, so values outside them are clipped without a word.
        layout: The training data's ``data.layout``.
        dtype: "uint8" for pixels, or "float32" for unscaled values.
        value_ranges: For such values, each channel's lowest and highest in training.
        interpolation: How an image is resized: "bilinear" or "bicubic".
        buckets: Where series differ in length, the lengths that batches are padded to. The last is
            ``width``, that of the longest series in the run's data.
        sample_rate: Of recordings, in hertz.

    >>> preprocessing = hj.data.Preprocessing(28, 28, 1, mean=(0.5,), std=(0.25,))
    >>> preprocessing.shape, preprocessing.normalise(jnp.ones((1,))).tolist()
    ((28, 28, 1), [2.0])
    """

    height: int
    width: int
    channels: int
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop_fraction: float = 1.0
    content_size: tuple[int, ...] = ()
    pixel_ranges: tuple[tuple[str, float, float], ...] = (("uint8", 0.0, 255.0),)
    clips: bool = False
    layout: str = ""
    dtype: str = "uint8"
    value_ranges: tuple[tuple[float, float], ...] = ()
    interpolation: str = "bilinear"
    buckets: tuple[int, ...] = ()
    sample_rate: int = 0

    def __post_init__(self) -> None:
        for name in ("mean", "std", "content_size", "buckets"):  # JSON brings tuples back as lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in ("pixel_ranges", "value_ranges"):
            object.__setattr__(self, name, tuple(map(tuple, getattr(self, name))))

    @property
    def is_series(self) -> bool:
        """Whether the examples are series, and not images."""
        return is_series(self.layout)

    @property
    def shape(self) -> tuple[int, ...]:
        """Height, width and channels; or of a series, steps and channels."""
        if self.is_series:
            return self.width, self.channels
        return self.height, self.width, self.channels

    @property
    def scale(self) -> Scale:
        """How stored values become bytes."""
        return Scale({kind: (black, white) for kind, black, white in self.pixel_ranges}, self.clips)

    def on_scale(self, scale: Scale) -> "Preprocessing":
        """The same, with another way from stored values to bytes."""
        ranges = tuple((kind, *limits) for kind, limits in scale.ranges.items())
        return dataclasses.replace(self, pixel_ranges=ranges, clips=scale.clips)

    def described_by(self, options: Options) -> "Preprocessing":
        """The same, for data with the ``layout`` and ``pixel_range`` that ``options`` give."""
        is_given = options.layout and is_series(options.layout) == self.is_series
        found = dataclasses.replace(self, layout=options.layout) if is_given else self
        return found.on_scale(given_scale(options.pixel_range)) if options.pixel_range else found

    def unnormalised(self) -> "Preprocessing":
        """Without what was measured on the training split, which changes no example of a split."""
        unmeasured: Any = {"mean": (0.0,), "std": (1.0,), "value_ranges": ()}
        return dataclasses.replace(self, **unmeasured, buckets=self.buckets[-1:])

    def bucket(self, lengths: Any) -> Any:
        """The steps to which series are padded. Beyond the last bucket, they double."""
        ladder = np.array([*self.buckets, *(self.width << shift for shift in range(1, 32))])
        return ladder[np.searchsorted(ladder, lengths)]

    def as_values(self, examples: Array) -> Array:
        """A split's examples in float32: bytes as pixels in [0, 1], and floats unscaled."""
        values = examples.astype(np.float32)
        return values / 255 if self.dtype == "uint8" else values

    def as_pixels(self, values: Array) -> Array:
        """`as_values` on a scale of 0 to 1, as a decoder or a picture needs them."""
        if not self.value_ranges:
            return values
        low, high = np.array(self.value_ranges, np.float32).T
        return (values - low) / np.where(low < high, high - low, np.float32(1))

    def normalise(self, pixels: ArrayLike) -> jax.Array:
        """The model's input, from `as_values`."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return (jnp.asarray(pixels) - mean) / std


def scaled(image: Pixels, preprocessing: Preprocessing, name: str, extent: Extent | None) -> Pixels:
    """Stored values in the preprocessing's ``dtype``. An ``extent`` is their whole array's."""
    if preprocessing.dtype == "float32":
        return np.asarray(image, np.float32)
    scale = preprocessing.scale
    is_bytes = not isinstance(image, np.ndarray) or image.dtype == np.uint8
    if is_bytes and scale.ranges.get("uint8", BYTE) == BYTE:
        return image
    array = np.asarray(image)
    return scale.to_bytes(array, extent or Extent.of(array), name, in_file=extent is None)


def leaves_unchanged(preprocessing: Preprocessing, shape: tuple[int, ...] | None) -> bool:
    if preprocessing.buckets:
        return False
    whole = preprocessing.crop_fraction == 1 or bool(preprocessing.content_size)
    return shape == (preprocessing.height, preprocessing.width, preprocessing.channels) and whole


def fit(
    image: Pixels, preprocessing: Preprocessing, name: str, random: Generator | None = None
) -> np.ndarray:
    """One image at the preprocessing's shape: its centre, or a ``random`` resized crop."""
    from PIL import Image

    require_fit(shape_of(image), preprocessing, name)
    if preprocessing.is_series:
        return np.asarray(image)[0]
    image = _with_channels(image, preprocessing.channels, name)
    shape = shape_of(image)
    if random is None and leaves_unchanged(preprocessing, shape):
        return np.asarray(image)
    height, width = preprocessing.content_size or preprocessing.shape[:2]
    if random is None:
        box = _centre_box(shape, width / height, preprocessing.crop_fraction)
    else:
        box = _random_box(shape, width / height, random)
    method = Image.Resampling[preprocessing.interpolation.upper()]
    image = _by_pillow(image, lambda picture: picture.resize((width, height), method, box))
    if not preprocessing.content_size:
        return image
    canvas = np.zeros(preprocessing.shape, image.dtype)
    top, left = (preprocessing.height - height) // 2, (preprocessing.width - width) // 2
    canvas[top : top + height, left : left + width] = image
    return canvas


def buckets_for(lengths: np.ndarray) -> tuple[int, ...]:
    """The longest, and those of its first halvings that hold any series. Each is compiled apart."""
    halvings = [math.ceil(lengths.max() / 2**shift) for shift in range(_MOST_BUCKETS)]
    return tuple(sorted({steps for steps in halvings if steps >= lengths.min()}))


def padded(series: Iterable[np.ndarray], steps: int) -> np.ndarray:
    """One array ``(series, steps, channels)``. Each repeats its end, as a shift in time does."""
    return np.stack([np.pad(each, [(0, steps - len(each)), (0, 0)], "edge") for each in series])


def reduction_factors(shapes: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """By which of JPEG's factors images of these ``shapes`` may shrink, and no crop be enlarged."""
    height, width = preprocessing.content_size or preprocessing.shape[:2]
    least_area = _LEAST_AREA * shapes[:, 0] * shapes[:, 1]
    drawn = np.sqrt(least_area / (_MOST_STRETCH * height * width))
    most = np.min([drawn, shapes[:, 0] / height, shapes[:, 1] / width], axis=0)
    return 2 ** np.searchsorted([2, 4, 8], most, side="right")


def reduced(image: Pixels, factor: int) -> Pixels:
    return _by_pillow(image, lambda picture: picture.reduce(factor))


def shrunk_to_fit(height: int, width: int, side: int) -> tuple[int, int]:
    scale = min(1, side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def require_fit(shape: tuple[int, ...], preprocessing: Preprocessing, name: str) -> None:
    """Images can be resized, and 8-bit ones made grey or colour. Nothing else is converted."""
    height, width, given = shape
    wanted = preprocessing.channels
    if preprocessing.is_series and height != 1:
        raise UserError(
            f"There are images of {height}×{width} in {name}, but "
            f"--config.data.layout={preprocessing.layout} is for arrays of series."
        )
    is_of_any_length = bool(preprocessing.buckets)
    if preprocessing.is_series and not is_of_any_length and (width, given) != preprocessing.shape:
        raise UserError(
            f"There are series of {width} steps and {given} channels in {name}, but the model "
            f"takes {preprocessing.width} and {wanted}. Cut or pad them to that."
        )
    converts = preprocessing.dtype == "uint8" and given <= 4 and wanted in (1, 3)
    if given != wanted and not converts:
        raise UserError(f"There are {given} channels in {name}, but the model takes {wanted}.")


def require_sample_rate(rate: int, preprocessing: Preprocessing, name: str) -> None:
    """A model that trained on arrays of floats knows of no rate, and takes any."""
    if rate and not (preprocessing.is_series and preprocessing.dtype == "float32"):
        raise UserError(f"{name} is sound, but the model takes images or series of bytes.")
    if rate and preprocessing.sample_rate not in (0, rate):
        raise UserError(
            f"{name} has a sample rate of {rate:,} Hz, but the model's is "
            f"{preprocessing.sample_rate:,}. Resample it."
        )


def require_known_bands(bands: int, wanted: int, options: Options, name: str) -> None:
    """Refuses to take the last of 2 or 4 bands as alpha, unless the ``options`` say that it is."""
    has_alpha = bool(options.channels) if options.alpha is None else options.alpha
    if bands in (2, 4) and bands != wanted and not (has_alpha or options.allow_ambiguous):
        raise UserError(
            f"There are {bands} channels in {name}, but the model takes {wanted}.\nIf the last is "
            "alpha, set --config.data.alpha=True. Otherwise give as many channels as the model "
            "takes."
        )


def _with_channels(image: Pixels, channels: int, name: str) -> Pixels:
    from PIL import Image

    given = shape_of(image)[2]
    if given == channels:
        return image
    image = np.asarray(image)
    if given in (2, 4):
        return _with_channels(upright(Image.fromarray(image), name), channels, name)
    if given == 1:
        return image.repeat(3, axis=2)
    return np.atleast_3d(np.asarray(Image.fromarray(image).convert("L")))


def _centre_box(shape: tuple[int, ...], aspect: float, fraction: float) -> Box:
    height = fraction * min(shape[0], shape[1] / aspect)
    width = fraction * min(shape[1], shape[0] * aspect)
    left, top = (shape[1] - width) / 2, (shape[0] - height) / 2
    return left, top, shape[1] - left, shape[0] - top


def _random_box(shape: tuple[int, ...], aspect: float, random: Generator) -> Box:
    """8% to 100% of the area, stretched by 3/4 to 4/3; the centre if ten draws do not fit."""
    for share, stretch, across, down in random.random((10, 4)).tolist():
        area = shape[0] * shape[1] * (_LEAST_AREA + (1 - _LEAST_AREA) * share)
        width = math.sqrt(area * aspect * _MOST_STRETCH ** (2 * stretch - 1))
        height = area / width
        if height <= shape[0] and width <= shape[1]:
            left, top = across * (shape[1] - width), down * (shape[0] - height)
            return left, top, left + width, top + height
    return _centre_box(shape, aspect, 1)


def _by_pillow(image: Pixels, change: Callable[[Any], Any]) -> np.ndarray:
    """Pillow's ``change`` of an image with any number of channels."""
    from PIL import Image

    if not isinstance(image, np.ndarray):
        return np.asarray(change(image))
    if image.shape[2] == 3 and image.dtype == np.uint8:
        return np.asarray(change(Image.fromarray(image)))
    return np.dstack([change(Image.fromarray(plane)) for plane in np.moveaxis(image, 2, 0)])


def as_picture(example: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """An example as uint8, to look at. A series becomes a plot of its first channels."""
    from PIL import Image, ImageDraw

    pixels = np.clip(preprocessing.as_pixels(preprocessing.as_values(example)), 0, 1)
    if not preprocessing.is_series:
        return np.rint(255 * pixels).astype(np.uint8)
    width, height = _PLOT_SIZE
    picture = Image.new("RGB", _PLOT_SIZE, "white")
    across = np.linspace(0, width - 1, len(pixels))
    for channel, colour in zip(pixels.T, _COLOURS, strict=False):
        down = _MARGIN + (1 - channel) * (height - 1 - 2 * _MARGIN)
        ImageDraw.Draw(picture).line(np.stack([across, down], 1).ravel().tolist(), colour)
    return np.asarray(picture)
