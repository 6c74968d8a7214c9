"""Exported models: which format a file's name asks for, and the function that is exported."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.backends import METHODS
from hyperjax.errors import UserError
from hyperjax.layers.spec import block_only
from hyperjax.models import classifier
from hyperjax.weights import tensor_files

Function = Callable[..., jax.Array]
Format = Literal["onnx", "safetensors", "jax.export"]
_FOR_PYTORCH = (".pt", ".pth", ".pt2", ".ptl", ".pte", ".ckpt", ".torchscript")
_OF_OTHERS = (
    *(".pkl", ".pickle", ".joblib", ".npy", ".npz", ".msgpack", ".mat", ".safetensor"),
    *(".h5", ".hdf5", ".keras", ".pb", ".tflite", ".mlmodel", ".mlpackage", ".gguf"),
    *(".ort", ".engine", ".trt", ".mlir", ".json", ".xml", ".zip", ".tar", ".gz"),
)
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def format_of(path: Path, real: bool = False) -> Format:
    """A name that promises nothing gets a `jax.export` file."""
    suffix = path.suffix.lower()
    if suffix in _FOR_PYTORCH:
        raise UserError(
            f"{path.name} promises a file of PyTorch's own, which hyperjax does not write.\nFor "
            f"weights that PyTorch loads, export {path.stem}.safetensors with --real."
        )
    if suffix in _OF_OTHERS:
        raise UserError(
            f"{path.name} promises a format that hyperjax does not write. End the name in .onnx, "
            ".safetensors or .jaxexport."
        )
    if suffix == tensor_files.SUFFIX:
        return "safetensors"
    if real:
        raise UserError(f"Real weights go into a .safetensors file, and not into {path.name}.")
    return "onnx" if suffix == ".onnx" else "jax.export"


def scores_function(model: nn.Module, variables: Mapping[str, Any], apply: Function) -> Function:
    """``apply(model, variables, *inputs)`` for batches of any size. It needs no native kernel."""
    if isinstance(model, classifier.Classifier) and model.method in METHODS:
        model = model.clone(method="block")  # It may pass this on to our functions.

    def scores(*inputs: jax.Array) -> Any:
        # What is done to a NumPy array happens at once, and its result would be stored instead.
        arrays = jax.tree.map(jnp.asarray, variables)
        with block_only(True):
            return apply(model, arrays, *inputs)

    if type(model).__module__.startswith("hyperjax."):
        return scores
    # A user's model may need its batch size as a number, as `len(x)` does.
    return jax.vmap(lambda *example: scores(*(part[None] for part in example))[0])


def any_batch(like: Sequence[np.ndarray]) -> list[jax.ShapeDtypeStruct]:
    (batch,) = jax.export.symbolic_shape("batch")
    return [jax.ShapeDtypeStruct((batch, *each.shape[1:]), each.dtype) for each in like]


def to_jax_export(function: Function, like: Sequence[np.ndarray]) -> bytes:
    """A `jax.export` artefact, for arguments ``like`` those but of any batch size."""
    export = jax.export.export(jax.jit(function), platforms=_PLATFORMS)
    return bytes(export(*any_batch(like)).serialize())
