"""Finds the layers whose kernels a WeightNorm or a SpectralNorm rewrites in each call."""

import collections
from typing import Any

from flax import nnx

Path = tuple[Any, ...]


def wrappers_in(model: nnx.Module) -> dict[int, list[tuple[Any, Path]]]:
    """By a module's id, the wrappers that normalise its parameters, and its path within each."""
    found = collections.defaultdict(list)
    for _, wrapper in nnx.iter_modules(model):
        if isinstance(wrapper, nnx.WeightNorm | nnx.SpectralNorm):
            for path, module in nnx.iter_modules(wrapper.layer_instance):
                found[id(module)].append((wrapper, path))
    return found
