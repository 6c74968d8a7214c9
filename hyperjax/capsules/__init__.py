"""Capsules: squashes, routing, the margin loss, capsule layers and decoders."""

from hyperjax.capsules.layers import (
    AttentionCapsules,
    ClassIndependentDecoder,
    ConvPrimaryCapsules,
    DenseDecoder,
    DensePrimaryCapsules,
    DepthwisePrimaryCapsules,
    RoutedCapsules,
)
from hyperjax.ops.capsules import (
    attention_routing,
    dynamic_routing,
    exp_squash,
    length,
    margin_loss,
    route,
    squash,
)

__all__ = [
    "AttentionCapsules",
    "ClassIndependentDecoder",
    "ConvPrimaryCapsules",
    "DenseDecoder",
    "DensePrimaryCapsules",
    "DepthwisePrimaryCapsules",
    "RoutedCapsules",
    "attention_routing",
    "dynamic_routing",
    "exp_squash",
    "length",
    "margin_loss",
    "route",
    "squash",
]
