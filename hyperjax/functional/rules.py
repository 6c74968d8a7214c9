"""A layer's multiplication rule, the real kernel that it makes, and fresh weights to go with it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from hyperjax import initializers
from hyperjax.algebra import QUATERNION, Algebra, families
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.algebra.core import adjoint
from hyperjax.checks import require_integer, require_multiple
from hyperjax.ops.block import block_kernel
from hyperjax.ops.capsules import length
from hyperjax.ops.sharding import whole_after

RuleLike: TypeAlias = Algebra | str | jax.Array | np.ndarray
_LECUN = initializers.lecun()


class Rule(NamedTuple):
    """A multiplication rule, and how to draw weights for it.

    Attributes:
        tensor: ``[c][o][i]``.
        algebra: Its algebra, where the tensor is a constant.
        form: Draws the weights.
        gain: The factor by which expanding fresh weights scales their deviation.
        rotates: Whether a weight rotates its input, and does not multiply it from the left.
    """

    tensor: jax.Array | np.ndarray
    algebra: Algebra | None = None
    form: initializers.Form = initializers.polar
    gain: float = 1.0
    rotates: bool = False

    @classmethod
    def of(cls, algebra: Algebra) -> "Rule":
        """The constant rule of ``algebra``."""
        shares = np.mean(algebra.rule**2, (1, 2))
        # The polar form favours the real part, which evens out only if all parts count alike.
        form = initializers.polar if np.ptp(shares) == 0 else initializers.normal
        return cls(algebra.rule, algebra, form, math.sqrt(shares.sum()))

    @property
    def n(self) -> int:
        return len(self.tensor)

    def transposed(self) -> "Rule":
        """The rule of the adjoint layer."""
        algebra = self.algebra and adjoint(self.algebra)
        return self._replace(tensor=self.tensor.swapaxes(1, 2), algebra=algebra)


# Normal quaternions are uniform rotations, whose mean is zero. The polar form's is not.
ROTATION = Rule(QUATERNION.rule, QUATERNION, initializers.normal, rotates=True)


def as_rule(owner: str, rule: RuleLike) -> Rule:
    if isinstance(rule, Algebra | str):
        return ROTATION if rule == "rotation" else Rule.of(as_algebra(rule))
    shape = getattr(rule, "shape", ())
    if len(shape) != 3 or len(set(shape)) != 1 or jnp.iscomplexobj(rule):
        found = f"{rule.dtype} of shape {shape}" if shape else repr(rule)
        raise ValueError(
            f"{owner}: rule must be an algebra, its name or a real array (n, n, n); got {found}."
        )
    return Rule(rule, form=initializers.uniform)


def expanded(rule: Rule, kernel: jax.Array, groups: int = 1) -> jax.Array:
    """The real kernel. With groups, its outputs come group by group."""
    expand = _rotation_kernel if rule.rotates else block_kernel
    return expand(rule.tensor, kernel, groups)


def _rotation_kernel(rule: jax.Array | np.ndarray, kernel: jax.Array, groups: int) -> jax.Array:
    """The real kernel of ``x → w x w* / |w|`` on imaginary parts, laid out as a block kernel is.

    Real parts are left out. They would all get the positive weights ``|w|``, and their sum would
    grow with the width at every layer.
    """
    _, *window, inputs, outputs = kernel.shape
    kernel = whole_after(kernel, 0)
    size = length(kernel, 0)
    w = kernel / jnp.sqrt(jnp.where(size == 0, 1, size))
    # With v the imaginary part of w, and V its product cut down to imaginary parts, the matrix
    # of x → w x w* is V² + v vᵀ. A transposed rule gives the transposed matrix.
    imaginary, cut = jnp.eye(4, 3, -1), rule[:, 1:, 1:]
    squares = jnp.einsum("com,dmi->cdoi", cut, cut)
    quadratic = squares + jnp.einsum("co,di->cdoi", imaginary, imaginary)
    quadratic = jnp.pad(quadratic, [(0, 0), (0, 0), (1, 0), (1, 0)]).astype(w.dtype)
    pairs = (w[:, None] * w).reshape(4, 4, *window, inputs, groups, outputs // groups)
    blocks = jnp.einsum("cdoi,cd...agb->...iagob", quadratic, pairs, precision="highest")
    return blocks.reshape(*window, 4 * inputs, 4 * outputs).astype(kernel.dtype)


def vectormap_rule(mixing: ArrayLike) -> jax.Array:
    """The rule whose block ``(o, i)`` is ``mixing[o][i] · kernel[(i − o) mod n]``.

    The vectormap layers start at ``hj.algebra.vectormap(n).rule.sum(0)``.

    >>> hj.functional.vectormap_rule(jnp.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[[1.0, 0.0], [0.0, 4.0]], [[0.0, 2.0], [3.0, 0.0]]]
    """
    mixing = jnp.asarray(mixing)
    if mixing.ndim != 2 or mixing.shape[0] != mixing.shape[1]:
        raise ValueError(f"vectormap_rule: mixing must be (n, n); got shape {mixing.shape}.")
    return mixing * families.cyclic_shifts(len(mixing))


def init_rule(key: jax.Array, n: int, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A random rule ``(n, n, n)`` to learn, drawn as that of a PHM layer is.

    >>> hj.functional.init_rule(jax.random.key(0), 4).shape
    (4, 4, 4)
    """
    require_integer("init_rule", n=n)
    return initializers.random_mixture(key, (n, n, n), dtype)


def init_kernel(
    key: jax.Array,
    shape: Sequence[int],
    rule: RuleLike,
    init: initializers.Initializer = _LECUN,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """A fresh kernel ``(n, *window, in/n, out/n)``, to stand for a real one of ``shape``.

    ``shape`` is ``(*window, in, out)``, where ``in`` counts the channels of one group. With
    ``rule``, the real kernel has the variance that ``init`` would give it.

    >>> hj.functional.init_kernel(jax.random.key(0), (3, 3, 12, 8), "quaternion").shape
    (4, 3, 3, 3, 2)
    """
    known = as_rule("init_kernel", rule)
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise ValueError(f"init_kernel: shape must be (*window, in, out); got {shape}.")
    *window, inputs, outputs = shape
    require_multiple("init_kernel", "input features", inputs, known.n)
    require_multiple("init_kernel", "output features", outputs, known.n)
    gain = known.gain if known.algebra else jnp.linalg.norm(known.tensor) / known.n
    stored = (known.n, *window, inputs // known.n, outputs // known.n)
    return initializers.component_kernels(key, init, known.form, stored, dtype, gain)
