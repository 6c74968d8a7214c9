"""Where a convolution reads its input."""

import math
import numbers
from typing import NamedTuple


class Axis(NamedTuple):
    """A convolution along one spatial axis."""

    size: int
    window: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    input_dilation: int = 1

    @property
    def extent(self) -> int:
        """From the first pixel to the last, with the holes of a dilated input."""
        return 0 if self.size == 0 else (self.size - 1) * self.input_dilation + 1

    @property
    def span(self) -> int:
        """From the first tap to the last, with the holes of a dilated kernel."""
        return (self.window - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.extent + sum(self.padding) - self.span) // self.stride + 1

    @property
    def reached(self) -> range:
        """From the first pixel that a window reaches to the last."""
        first, step = -self.padding[0], self.input_dilation
        last = first + (self.outputs - 1) * self.stride + self.span - 1
        return range(max(0, math.ceil(first / step)), min(self.size, last // step + 1))

    def transposed(self) -> "Axis":
        """The convolution that gives the input's gradient from the output's, with flipped taps."""
        before = self.span - 1 - self.padding[0]
        after = self.extent + self.padding[0] - (self.outputs - 1) * self.stride - 1
        steps = self.dilation, self.stride
        return Axis(self.outputs, self.window, self.input_dilation, (before, after), *steps)


class Geometry(NamedTuple):
    """A convolution's spatial axes and channel groups. A dense layer has no axes."""

    axes: tuple[Axis, ...] = ()
    groups: int = 1

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def is_symbolic(self) -> bool:
        """Whether a size is left open, under `jax.export`."""
        return not all(isinstance(axis.size, numbers.Integral) for axis in self.axes)

    @property
    def is_plain(self) -> bool:
        """Whether there is neither a group nor a dilation."""
        return self.groups == 1 and all(a.dilation == a.input_dilation == 1 for a in self.axes)

    @property
    def may_be_causal(self) -> bool:
        """Whether the padding suits a layer that must not see ahead, not even by its rounding.

        A series may also have been padded beforehand, or be cropped afterwards.
        """
        if len(self.axes) == 1:
            (axis,) = self.axes
            return not any(axis.padding) or max(axis.padding) >= axis.span - 1
        return any(0 == axis.padding[1] < axis.window - 1 <= axis.padding[0] for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)
