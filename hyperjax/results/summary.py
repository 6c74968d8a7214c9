"""A model's layers, with their parameters and the multiply-adds of one image.

Multiply-adds are those of the definition, in real numbers: a quaternion product counts 16. The
fast backends need fewer. Biases, batch norm and activations are not counted, nor is a layer that
neither describes itself nor is one of Flax's dense layers and convolutions.
"""

import collections
import math
from typing import NamedTuple

import flax.linen as nn

from hyperjax import walk
from hyperjax.layers.spec import LayerSpec, Shape
from hyperjax.models.classifier import walk_classifier


class Row(NamedTuple):
    """A layer that owns parameters. ``output`` has no batch axis."""

    name: str
    kind: str
    output: Shape
    parameters: int
    multiply_adds: int

    @property
    def is_decoder(self) -> bool:
        return self.name.startswith("decoder/")


def layers(model: nn.Module, image: Shape) -> list[Row]:
    """The layers in the order in which they run. Only shapes are computed."""
    whole = model.clone(remat=False) if hasattr(model, "remat") else model
    # Only in training is batch norm a layer of its own.
    variables, nodes = walk_classifier(whole, image, train=True)
    owned: dict[walk.Path, dict[str, Shape]] = collections.defaultdict(dict)
    for path, leaf in variables.items():
        if path[0] == "params":
            owned[path[:-1]][path[-1]] = leaf.shape
    rows = []
    for path in [*filter(owned.get, nodes), *sorted(owned.keys() - nodes.keys())]:
        spec, shapes = nodes[path].spec if path in nodes else LayerSpec(""), owned[path]
        stack = spec.linear.stack(shapes) if spec.linear else ()
        sizes = sum(map(math.prod, shapes.values())), math.prod(stack) * spec.multiply_adds
        rows.append(Row(walk.name_of(path[1:]), spec.kind, spec.outputs[1:], *sizes))
    return rows
