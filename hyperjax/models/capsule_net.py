"""One capsule network with three choices: the primary capsules, the routing and the decoder."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from hyperjax import capsules as caps
from hyperjax.layers.spec import numerics
from hyperjax.models.classifier import Batch, Classifier

_RECONSTRUCTION_WEIGHT = 0.0005
# Class capsules start short. For QCN with 10 classes, this draws the transform from U(±0.58).
_ROUTING_GAIN = 0.33
_THUMBNAIL = (16, 16)
# The error of a thumbnail weighs as that of an MNIST digit, however large the image.
_MNIST_PIXELS = 28 * 28
_CHOICES = {
    "primary": ("dense", "conv", "depthwise"),
    "routing": ("dynamic", "attention"),
    "decoder": ("dense", "class_independent", "thumbnail"),
}
# The fields that mean something only with some choices.
_NEEDS = {
    "primary_capsules": ("primary", ("dense", "depthwise")),
    "capsule_types": ("primary", ("conv",)),
    "strides": ("primary", ("depthwise",)),
    "grid": ("primary", ("depthwise",)),
    "routing_iterations": ("routing", ("dynamic",)),
    "softmax_over": ("routing", ("dynamic",)),
    "share_transforms": ("routing", ("dynamic",)),
    "one_transform": ("routing", ("dynamic",)),
}


class CapsuleOutput(NamedTuple):
    """``lengths (batch, classes)``, ``capsules (batch, classes, 16)``, and the ``reconstruction``.

    >>> hj.models.CapsuleOutput._fields
    ('lengths', 'capsules', 'reconstruction')
    """

    lengths: jax.Array
    capsules: jax.Array
    reconstruction: jax.Array


class CapsuleNet(Classifier):
    """Images ``(batch, height, width, channels)`` to a `CapsuleOutput`.

    Attributes:
        primary: "dense" (QCN), "conv" (CapsNet) or "depthwise" (Efficient-CapsNet).
        primary_capsules: How many dense or depthwise primary capsules there are.
        capsule_types: The convolutional primary capsules at each position.
        decoder: "dense"; "class_independent" (QCN+); or "thumbnail", which enlarges 16×16 pixels.
        width: The channels of the first convolution.
        strides: Those of the four convolutions before depthwise primary capsules.
        grid: The side to which depthwise primary capsules average their feature map, so that their
            size does not depend on the image's.
        routing: "dynamic" or "attention".
        routing_iterations: The rounds of `hyperjax.capsules.dynamic_routing`.
        softmax_over: What the couplings of routing sum to 1 over: "outputs" or "inputs".
        share_transforms: Whether all positions share a transform. Dense primary capsules have no
            positions, so they all share one.
        one_transform: Whether all primary capsules share one, whatever their type (Aff-CapsNets).

    As in `hyperjax.Classifier`: ``num_classes``, ``dtype``, ``param_dtype``, ``precision``,
    ``axis_name``, ``method`` and ``remat``.

    >>> model, images = hj.models.CapsuleNet(10), jnp.ones((2, 28, 28, 1))
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), images)[0].lengths.shape
    (2, 10)
    """

    _: dataclasses.KW_ONLY
    primary: str = "dense"
    primary_capsules: int = 6
    capsule_types: int = 32
    decoder: str = "dense"
    width: int = 256
    routing_iterations: int = 3
    softmax_over: str = "outputs"
    share_transforms: bool = False
    one_transform: bool = False
    routing: str = "dynamic"
    strides: tuple[int, ...] = (1, 1, 1, 2)
    grid: int | None = None

    @nn.compact
    def __call__(
        self,
        images: jax.Array,
        train: bool = False,
        *,
        labels: jax.Array | None = None,
        mask: jax.Array | None = None,
        nudge: jax.Array | None = None,
    ) -> CapsuleOutput:
        """The decoder gets the capsules of ``labels``, or without them the longest ones.

        ``nudge (batch, 16)`` is added to them first, to see what each dimension does.
        """
        for field, choices in _CHOICES.items():
            if (given := getattr(self, field)) not in choices:
                wanted = " or ".join(map(repr, choices))
                raise ValueError(f"{field} must be {wanted}; got {given!r}.")
        capsules = self._route(self._primary(images, train, mask))
        lengths = caps.length(capsules)
        chosen = lengths.argmax(-1) if labels is None else jnp.asarray(labels)
        decoded = capsules if nudge is None else capsules + nudge[:, None]
        reconstruction = self._decode(decoded, chosen, images.shape[1:], train, mask)
        return CapsuleOutput(lengths, capsules, reconstruction)

    @nn.nowrap
    def _primary(self, images: jax.Array, train: bool, mask: jax.Array | None) -> jax.Array:
        fields = {"features": self.width, "method": self.method, "name": "primary"}
        fields |= numerics(self)
        if self.primary == "depthwise":
            stage: Any = caps.DepthwisePrimaryCapsules
            stage = nn.remat(stage, static_argnums=(2,)) if self.remat else stage
            fields |= {"strides": self.strides, "grid": self.grid, "axis_name": self.axis_name}
            return stage(self.primary_capsules, **fields)(images, train, mask)
        dense = self.primary == "dense"
        stage = caps.DensePrimaryCapsules if dense else caps.ConvPrimaryCapsules
        stage = nn.remat(stage) if self.remat else stage
        return stage(self.primary_capsules if dense else self.capsule_types, **fields)(images)

    @nn.nowrap
    def _route(self, x: jax.Array) -> jax.Array:
        if self.routing == "attention":
            return caps.AttentionCapsules(
                self.num_classes, gain=_ROUTING_GAIN, name="routing", **numerics(self)
            )(x)
        types = self.capsule_types if self.primary == "conv" and not self.one_transform else 1
        return caps.RoutedCapsules(
            self.num_classes,
            iterations=self.routing_iterations,
            softmax_over=self.softmax_over,
            shared_types=types if self.share_transforms or self.one_transform else None,
            gain=_ROUTING_GAIN,
            method=self.method,
            name="routing",
            **numerics(self),
        )(x)

    @nn.nowrap
    def _decode(
        self,
        capsules: jax.Array,
        labels: jax.Array,
        image_shape: tuple[int, ...],
        train: bool,
        mask: jax.Array | None,
    ) -> jax.Array:
        fields: dict[str, Any] = numerics(self) | {"name": "decoder"}
        if self.decoder == "dense":
            return caps.DenseDecoder(image_shape, **fields)(capsules, labels)
        if self.decoder == "thumbnail":
            small = caps.DenseDecoder((*_THUMBNAIL, image_shape[-1]), **fields)(capsules, labels)
            return jax.image.resize(small, (small.shape[0], *image_shape), "bilinear")
        fields |= {"axis_name": self.axis_name, "method": self.method}
        return caps.ClassIndependentDecoder(image_shape, **fields)(capsules, labels, train, mask)

    def scores(self, images: jax.Array) -> jax.Array:
        return self(images).lengths  # Under jit, the unused decoder is dropped.

    def losses(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        labels = batch.labels if train and jnp.ndim(batch.labels) == 1 else None
        out = self(batch.images, train, labels=labels, mask=batch.mask)
        errors = jnp.square(out.reconstruction.astype(jnp.float32) - batch.pixels).sum((1, 2, 3))
        if self.decoder == "thumbnail":
            errors *= _MNIST_PIXELS / math.prod(batch.pixels.shape[1:])
        targets = batch.labels if batch.targets is None else batch.targets
        margins = caps.margin_loss(out.lengths, targets)
        return margins + _RECONSTRUCTION_WEIGHT * errors, out.lengths

    def pictures(self, batch: Batch) -> dict[str, jax.Array]:
        return {"reconstructions": self(batch.images).reconstruction}


def unused_fields(fields: Mapping[str, Any]) -> set[str]:
    """The fields that have no effect on a `CapsuleNet` with these."""
    return {
        field
        for field, (choice, values) in _NEEDS.items()
        if fields.get(choice, getattr(CapsuleNet, choice)) not in values
    }
