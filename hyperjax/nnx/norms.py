"""Batch norms for NNX: two that treat a hypercomplex element as a whole, and a real one."""

import dataclasses
from dataclasses import InitVar
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jax import lax
from jax.typing import ArrayLike

from hyperjax.functional import norms
from hyperjax.layers import norms as linen
from hyperjax.layers.spec import method_of
from hyperjax.nnx.linear import chosen, with_fields


@with_fields
class _BatchNorm(nnx.Module):
    """Normalises each element over all axes but the last."""

    _norm: ClassVar[norms.Norm]
    num_features: int
    n: int = 4
    _: dataclasses.KW_ONLY
    use_running_average: bool | None = False
    momentum: float = 0.99
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True
    axis_name: str | None = None
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    rngs: InitVar[nnx.Rngs | None] = None

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        owner, norm, dtype = type(self).__name__, self._norm, self.param_dtype
        norms.require_rates(owner, self.momentum, self.epsilon)
        elements = norm.elements(owner, self.num_features, self.n)
        for name, value in norm.fresh_statistics(elements, self.n, dtype).items():
            setattr(self, name, nnx.BatchStat(value))
        scale, bias = norm.unit(elements, self.n, dtype), jnp.zeros(self.num_features, dtype)
        self.scale = nnx.data(nnx.Param(scale) if self.use_scale else None)
        self.bias = nnx.data(nnx.Param(bias) if self.use_bias else None)

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """``mask`` broadcasts to ``x``. Statistics leave out an element with a false component."""
        owner = type(self).__name__
        running = chosen(self, "use_running_average", use_running_average)
        before = {name: getattr(self, name)[...] for name in ("mean", self._norm.spread)}
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        options = running, self.momentum, self.epsilon, mask, self.axis_name, self.dtype
        y, after = self._norm.apply(owner, x, before, self.n, scale, bias, *options)
        if not running:
            for name, value in after.items():
                getattr(self, name).set_value(lax.stop_gradient(value))
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `flax.nnx.view`.

        Args:
            use_running_average: Whether to use the running statistics.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


class WhiteningBatchNorm(_BatchNorm):
    """Decorrelates each element's components, as `hyperjax.WhiteningBatchNorm` does.

    Attributes:
        num_features: Real channels, a multiple of ``n``.
        use_running_average: Whether to use the running statistics, and not those of the batch.
            ``eval()`` and ``train()`` set it, and a call may override it.
        rngs: Taken as in `flax.nnx.BatchNorm`. Nothing here starts at random.

    As in `hyperjax.WhiteningBatchNorm`: ``n``, ``momentum``, ``epsilon``, ``use_scale``,
    ``use_bias``, ``axis_name``, ``dtype`` and ``param_dtype``.

    >>> from flax import nnx
    >>> norm = hj.nnx.WhiteningBatchNorm(8, rngs=nnx.Rngs(0))
    >>> norm.scale.shape, norm.mean.shape, norm.cov.shape
    ((2, 4, 4), (8,), (2, 4, 4))
    """

    _norm = norms.WHITENING


class HyperBatchNorm(_BatchNorm):
    """Scales each element by its one variance, as `hyperjax.HyperBatchNorm` does.

    As in `hyperjax.nnx.WhiteningBatchNorm`: ``num_features``, ``use_running_average`` and ``rngs``.
    As in `hyperjax.WhiteningBatchNorm`: ``n``, ``momentum``, ``epsilon``, ``use_scale``,
    ``use_bias``, ``axis_name``, ``dtype`` and ``param_dtype``.

    >>> from flax import nnx
    >>> norm = hj.nnx.HyperBatchNorm(8, rngs=nnx.Rngs(0))
    >>> norm.scale.shape, norm.mean.shape, norm.var.shape
    ((2,), (8,), (2,))
    """

    _norm = norms.ONE_VARIANCE


class BatchNorm(nnx.BatchNorm):
    """Its mask is for whole examples, and a batch without any leaves the statistics alone."""

    def __init__(
        self, features: int, axis_name: str | None, dtype: Dtype, method: str, rngs: nnx.Rngs
    ) -> None:
        super().__init__(
            features,
            momentum=linen.BatchNorm.momentum,
            epsilon=linen.BatchNorm.epsilon,
            axis_name=axis_name,
            param_dtype=dtype,
            rngs=rngs,
        )
        self.method = method

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
    ) -> jax.Array:
        moments = self.mean[...], self.var[...]
        if not chosen(self, "use_running_average", use_running_average):
            options = self.momentum, self.axis_name, method_of(self)
            moments, running = norms.batch_moments(x, moments, mask, *options)
            self.mean[...], self.var[...] = lax.stop_gradient(running)
        assert self.scale is not None and self.bias is not None
        affine = norms.scale_and_shift(moments, self.scale[...], self.bias[...], self.epsilon)
        return norms.apply_affine(x, *affine, method=method_of(self))
