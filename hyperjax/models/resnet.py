"""One ResNet with two independent choices: the convolution and the head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from hyperjax import initializers
from hyperjax.algebra import Algebra
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.checks import require_real
from hyperjax.functional.components import lift_image
from hyperjax.functional.norms import zero_masked
from hyperjax.layers.linear import Conv, PHMDense, RealConv
from hyperjax.layers.norms import BatchNorm
from hyperjax.layers.spec import LayerSpec, Linear, Shape
from hyperjax.models.classifier import Batch, Classifier, cross_entropy
from hyperjax.ops.block import Epilogue
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.pooling import halving_max_pool
from hyperjax.ops.sharding import whole_after

ModuleFactory = Callable[..., nn.Module]
_EXPANSION = 4


def _with_method(conv: ModuleFactory, method: str) -> ModuleFactory:
    """Passes ``method`` on, unless ``conv`` is a class that has none, as `flax.linen.Conv`."""
    kind = conv.func if isinstance(conv, functools.partial) else conv
    if dataclasses.is_dataclass(kind) and "method" not in kind.__dataclass_fields__:
        return conv
    return functools.partial(conv, method=method)


class ConvNorm(nn.Module):
    """A convolution and its batch norm, which evaluation folds into the convolution."""

    features: int
    window: int
    stride: int
    conv: ModuleFactory
    norm: Callable[..., BatchNorm]

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train: bool,
        mask: jax.Array | None,
        residual: jax.Array | None = None,
        relu: bool = True,
    ) -> jax.Array:
        window = (self.window,) * (x.ndim - 2)
        conv = self.conv(
            self.features, window, strides=self.stride, padding=self.window // 2, name="conv"
        )
        norm = self.norm(self.features, name="norm")
        # Flax's convolution, or a subclass of ours with a call of its own, can absorb nothing.
        if train or type(conv).__call__ is not Conv.__call__:
            return norm(conv(x), train, mask, residual, relu)
        scale, shift = norm.folded()
        return conv(x, scale=scale, shift=shift, residual=residual, relu=relu)


class Block(nn.Module):
    """A residual block: two 3×3 layers, or a bottleneck of 1×1, 3×3 and 1×1."""

    width: int
    stride: int
    bottleneck: bool
    layer: ModuleFactory

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, mask: jax.Array | None) -> jax.Array:
        if self.bottleneck:
            plan = [
                (self.width, 1, 1),
                (self.width, 3, self.stride),
                (_EXPANSION * self.width, 1, 1),
            ]
        else:
            plan = [(self.width, 3, self.stride), (self.width, 3, 1)]
        *inner, last = (self.layer(*sizes, name=f"layer{i}") for i, sizes in enumerate(plan))
        y = x
        for layer in inner:
            y = layer(y, train, mask)
        features = plan[-1][0]
        if self.stride > 1 or x.shape[-1] != features:
            x = self.layer(features, 1, self.stride, name="shortcut")(x, train, mask, relu=False)
        return last(y, train, mask, residual=x)


class PHMHead(PHMDense):
    """A PHM layer of any size: it pads its input with zeros and slices its output."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = jnp.pad(inputs, [(0, 0), (0, -inputs.shape[-1] % self.n)])
        operands = self.operands(x.shape[-1])
        return Epilogue(shift=operands.bias)(operands.multiply(x, Geometry())[:, : self.features])

    @nn.nowrap
    def as_linear(self, in_features: int | None = None) -> Linear:
        return dataclasses.replace(super().as_linear(in_features), pads=True)


class ResNet(Classifier):
    """Images ``(batch, height, width, channels)`` to logits ``(batch, num_classes)``.

    Given series ``(batch, steps, channels)``, it has 1-D kernels.

    Attributes:
        blocks: The blocks in each stage.
        bottleneck: Whether they are bottlenecks.
        width: The real channels of the first stage. Each later stage doubles them.
        widths: The real channels of each stage, in place of ``width``.
        conv: The convolution's class.
        n: The components of ``conv``, to which the image's channels are lifted.
        head_n: The components of the PHM head, or None for a real dense head.
        head_algebra: An algebra at whose rule a PHM head starts, and not at random. The PHM
            paper's Eq. 7 is "vectormap(5)".
        learn_head_rule: If False, the head keeps that rule.
        stem: "small" (3×3) or "imagenet" (7×7 with stride 2, and a max pool).
        zero_first: Puts RGB behind a zero channel even where ``n`` is under 4, as the weights of
            HyperNets' ResNets expect.

    As in `hyperjax.Classifier`: ``num_classes``, ``dtype``, ``param_dtype``, ``precision``,
    ``axis_name``, ``method`` and ``remat``.

    >>> model = hj.models.ResNet(10, blocks=(1, 1), width=8, conv=hj.QuaternionConv, n=4)
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.ones((2, 8, 8, 3)))[0].shape
    (2, 10)
    """

    _: dataclasses.KW_ONLY
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    width: int = 64
    conv: ModuleFactory = RealConv
    n: int = 1
    head_n: int | None = None
    stem: str = "small"
    widths: tuple[int, ...] = ()
    head_algebra: Algebra | str | None = None
    learn_head_rule: bool = True
    zero_first: bool = False

    @nn.compact
    def __call__(
        self, images: jax.Array, train: bool = False, *, mask: jax.Array | None = None
    ) -> jax.Array:
        """Examples where ``mask (batch,)`` is false stay out of batch norm's statistics."""
        if images.ndim not in (3, 4):
            raise ValueError(
                "The input must be images (batch, height, width, channels) or series "
                f"(batch, steps, channels); got {images.shape}."
            )
        require_real("ResNet", images)
        rank = images.ndim - 2
        numerics: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        if self.precision is not None:  # A user's own convolution need not have the field.
            numerics["precision"] = self.precision
        conv = _with_method(self.conv, self.method)
        conv = functools.partial(conv, use_bias=False, kernel_init=initializers.he(), **numerics)
        norm = functools.partial(
            BatchNorm, axis_name=self.axis_name, param_dtype=self.param_dtype, method=self.method
        )
        layer = functools.partial(ConvNorm, conv=conv, norm=norm)

        widths = self._widths()
        first = widths[0] if widths else self.width
        x = self._lifted(zero_masked(whole_after(images, 1), mask if train else None))
        if self.stem == "small":
            x = layer(first, 3, 1, name="stem")(x, train, mask)
        elif self.stem == "imagenet":
            x = halving_max_pool(layer(first, 7, 2, name="stem")(x, train, mask))
        else:
            raise ValueError(f"stem must be 'small' or 'imagenet'; got {self.stem!r}.")

        block = nn.remat(Block, static_argnums=(2,)) if self.remat else Block
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                stride, name = 2 if stage and not index else 1, f"stage{stage + 1}_block{index}"
                x = block(widths[stage], stride, self.bottleneck, layer, name=name)(x, train, mask)

        head = functools.partial(self._head(), kernel_init=initializers.glorot(), **numerics)
        return head(self.num_classes, name="head")(x.mean((1, 2)[:rank]))

    @nn.nowrap
    def layer_spec(self, inputs: Shape, outputs: Shape) -> LayerSpec:
        if not inputs:
            return LayerSpec("ResNet")
        with jax.ensure_compile_time_eval():  # The caller may be under jit.
            is_read = np.asarray(self._lifted(jnp.ones(inputs[-1]))) != 0
        return LayerSpec("ResNet", outputs, real_inputs={("stem", "conv"): is_read})

    @nn.nowrap
    def _lifted(self, images: jax.Array) -> jax.Array:
        if self.zero_first and images.shape[-1] in (1, 3):
            images = lift_image(images, 4)
        return lift_image(images, self.n)

    @nn.nowrap
    def _widths(self) -> tuple[int, ...]:
        stages = len(self.blocks)
        if self.widths and len(self.widths) != stages:
            raise ValueError(
                f"widths must have a width for each of the {stages} stages of "
                f"blocks={self.blocks}; got {self.widths}."
            )
        return self.widths or tuple(self.width << stage for stage in range(stages))

    @nn.nowrap
    def _head(self) -> ModuleFactory:
        n, algebra = self.head_n, self.head_algebra
        if algebra is None and not self.learn_head_rule:
            raise ValueError("learn_head_rule=False needs a head_algebra whose rule to keep.")
        if algebra is not None:
            n = as_algebra(algebra).n
            if self.head_n not in (None, n):
                raise ValueError(f"head_algebra={algebra} has {n} components, not {self.head_n}.")
        if n is None:
            return nn.Dense
        return functools.partial(
            PHMHead, n=n, algebra=algebra, learn_rule=self.learn_head_rule, method="block"
        )

    def losses(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        return cross_entropy(self, self(batch.images, train, mask=batch.mask), batch)
