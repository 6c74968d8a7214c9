"""What a backend is: a way to compute the hypercomplex product of one layer."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
from jax import lax
from jax.typing import DTypeLike

from hyperjax.algebra import Algebra, Factorisation
from hyperjax.algebra.core import has_independent_parts, mixes_independent_parts
from hyperjax.ops import factors
from hyperjax.ops.block import Epilogue
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.winograd import LOCAL_TILE, MOST_POINTS

# The transforms grow with the square of a window. Beyond these, XLA's convolution is about as fast,
# and starts much sooner.
_LONGEST_WINDOW, _MOST_TAPS = 128, 512
# In a matrix of this many entries, reading the weights outweighs the arithmetic of a few rows.
_LARGE_KERNEL = 128 * 128


def default_device() -> Any:
    """The device on which this process puts new arrays."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


class Problem(NamedTuple):
    """All that the choice of a backend depends on.

    Attributes:
        inputs, outputs: Real channels in a group.
        algebra: None for a learned rule.
        mask_shape: That of the mask by which the kernel was multiplied, with a component axis.
        needs_block: Whether to take the block kernel whatever the method: no other would gain.
        is_prepared: Whether the work on the weights is done once, for many inputs.
    """

    batch: int
    inputs: int
    outputs: int
    geometry: Geometry
    algebra: Algebra | None
    n: int
    dtype: DTypeLike
    mask_shape: tuple[int, ...] | None = None
    precision: lax.PrecisionLike = None
    needs_block: bool = False
    is_prepared: bool = False

    @property
    def rows(self) -> int:
        return self.batch * math.prod(self.geometry.outputs)

    def factorable(self, is_forced: bool = False) -> Algebra | None:
        """The algebra, if its factorisation may replace the block kernel.

        That adds components up, so it cannot keep them apart as a mask or a rule may.
        """
        if self._masks_components or not (self.algebra and self.algebra.factorisation):
            return None
        return self.algebra if is_forced or not mixes_independent_parts(self.algebra) else None

    @property
    def has_factorable_rule(self) -> bool:
        """Whether the rule is a learned one, whose factors are worth looking for."""
        return self.algebra is None and self.n in factors.PRODUCTS and not self._masks_components

    @property
    def _masks_components(self) -> bool:
        return self.mask_shape is not None and self.mask_shape[0] > 1

    @property
    def has_long_window(self) -> bool:
        is_long = any(axis.window > _LONGEST_WINDOW for axis in self.geometry.axes)
        return is_long or self.geometry.taps > _MOST_TAPS

    @property
    def has_large_kernel(self) -> bool:
        return self.inputs * self.outputs >= _LARGE_KERNEL

    @property
    def largest_tile(self) -> int:
        """Winograd's method adds pixels up, and a masked one never quite cancels again.

        Tiles beyond `LOCAL_TILE` are given up when the largest of a pixel's channels is an outlier.
        That would let the future decide how the past is rounded, and one part of a dual number hide
        an outlier in the other.
        """
        if self.mask_shape:
            return 1
        has_parts = self.algebra and has_independent_parts(self.algebra)
        return LOCAL_TILE if has_parts or self.geometry.may_be_causal else MOST_POINTS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """A kernel in the form that its backend multiplies by. It serves any batch and image size."""

    arrays: list[jax.Array]
    n: int = dataclasses.field(metadata={"static": True})
    backend: "Backend" = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """It gives the values and the gradients of the block kernel, from the same parameters.

    An instance holds the settings for one layer, and is a static argument of `jax.jit`.

    Attributes:
        algebra: The one whose factorisation replaces the block kernel, if any.
        precision: The layer's. `product.choose` sets it, so `variants` need not.
    """

    algebra: Algebra | None = None
    precision: lax.PrecisionLike = dataclasses.field(default=None, kw_only=True)
    # If not, a choice that was made for a CPU gives way to the block kernel elsewhere.
    suits_any_platform: ClassVar[bool] = False

    @property
    def factorisation(self) -> Factorisation | None:
        return self.algebra.factorisation if self.algebra else None

    @classmethod
    def variants(cls, problem: Problem, algebra: Algebra | None) -> Sequence["Backend"]:
        """The settings that serve ``problem`` with this factorisation or none. It may be empty."""
        return [cls(algebra)]

    def cost(self, problem: Problem) -> float:
        """An estimate of the time, in a unit that the backends of one tier share."""
        return 0

    def wins(self, problem: Problem) -> bool:
        """Whether "auto" takes this before the later tiers: where it was measured to be faster."""
        return True

    def accepts(self, x: jax.Array, weights: Weights, geometry: Geometry) -> bool:
        """Whether `apply` can multiply ``x`` by weights that were prepared for another input."""
        return x.dtype == weights.arrays[0].dtype

    @abc.abstractmethod
    def prepare(self, rule: jax.Array, kernel: jax.Array, geometry: Geometry) -> Weights:
        """All the work on ``kernel (n, *window, in/n, out/n)`` that needs no input."""

    @abc.abstractmethod
    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        """``epilogue(product)``, for ``x (batch, *size, channels)``."""

    def multiply(
        self,
        x: jax.Array,
        rule: jax.Array,
        kernel: jax.Array,
        epilogue: Epilogue,
        geometry: Geometry,
    ) -> jax.Array:
        """`prepare` and then `apply`, for weights that are used once."""
        return self.apply(x, self.prepare(rule, kernel, geometry), epilogue, geometry)
