"""A model's weights as real ones, under PyTorch's names and with its axes."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict

from hyperjax.layers.spec import LayerSpec, Linear, Shape
from hyperjax.models import classifier
from hyperjax.models.resnet import ResNet
from hyperjax.walk import Flat
from hyperjax.weights.conversion import to_real
from hyperjax.weights.torch_layers import NORM_NAMES, STEP_COUNT, torch_module


def state_dict(model: nn.Module, variables: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """For examples of ``shape``. What PyTorch has no layer for keeps its name and its axes.

    A ResNet's is that of the torchvision ResNet which equals it.
    """
    nodes, is_resnet = classifier.walk_classifier(model, shape).nodes, isinstance(model, ResNet)
    state = {}
    for (collection, *path, name), value in _real_variables(model, variables, shape).items():
        array = np.asarray(value, np.float32 if is_resnet else None)
        node = nodes.get(("params", *path))
        spec = node.spec if node else LayerSpec("")
        if is_resnet:
            path = [torch_module(tuple(path))]
        if spec.is_norm:
            name = NORM_NAMES.get((collection, name), name)
            if is_resnet:
                state[f"{path[0]}.{STEP_COUNT}"] = np.zeros((), np.int64)
        elif spec.linear and name == "kernel" and _has_torch_layer(spec.linear, array):
            name, array = "weight", _with_torch_axes(spec.linear, array)
        elif collection != "params":
            path = [collection, *path]  # A parameter may have the same name.
        state[".".join((*path, name))] = array
    return state


def _real_variables(model: Any, variables: Mapping[str, Any], shape: Shape) -> Flat:
    if not hasattr(model, "as_nnx"):
        batch = classifier.example_batch(model, shape)
        return flatten_dict(to_real(model, variables, batch, False, method=classifier.forward))
    # The module itself is converted, since it may have adapters to merge.
    real = flatten_dict(to_real(model.as_nnx(variables, shape)))
    arrays = {tuple(map(str, path)): array for path, array in real.items()}
    collections = {path[1:]: path[0] for path in flatten_dict(dict(variables))}
    return {(collections.get(path, "params"), *path): array for path, array in arrays.items()}


def _has_torch_layer(layer: Linear, kernel: np.ndarray) -> bool:
    """A stack has none, nor has a dense layer that stands for a general contraction."""
    return kernel.ndim == len(layer.window) + 2 and bool(layer.window or not layer.arrangements)


def _with_torch_axes(layer: Linear, kernel: np.ndarray) -> np.ndarray:
    # PyTorch's transposed convolution is the adjoint of the convolution that has its weight.
    if layer.is_transposed and not layer.transpose_kernel:
        kernel = np.flip(kernel, tuple(range(kernel.ndim - 2))).swapaxes(-1, -2)
    return np.ascontiguousarray(np.moveaxis(kernel, (-1, -2), (0, 1)))
