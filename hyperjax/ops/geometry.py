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
    def outputs(self) -> int:
        padded = self.extent + sum(self.padding)
        return (padded - (self.window - 1) * self.dilation - 1) // self.stride + 1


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
            return not any(axis.padding) or max(axis.padding) >= axis.window - 1
        return any(0 == axis.padding[1] < axis.window - 1 <= axis.padding[0] for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)
