"""The ways to compute a layer, and the choice among them. Internal.

`base` says what a backend is. `xla`, `tiled` and `compiled` hold those of the hypercomplex product,
and `product` has their table. `capsules` chooses for the capsule layers, and `autotuning` measures.
"""

from hyperjax.backends.base import Problem, Weights, default_device
from hyperjax.backends.product import METHODS, require_method

__all__ = ["METHODS", "Problem", "Weights", "default_device", "require_method"]
