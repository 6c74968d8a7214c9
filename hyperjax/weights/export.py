"""Exported models: which format a file's name asks for, and the function that is exported."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.errors import UserError
from hyperjax.models import classifier
from hyperjax.ops.plan import METHODS
from hyperjax.weights import tensor_files

Function = Callable[[jax.Array], jax.Array]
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


def scores_function(model: nn.Module, variables: Mapping[str, Any]) -> Function:
    """From normalised inputs, of any batch size, to scores."""

    def scores(inputs: jax.Array) -> Any:
        # What is done to a NumPy array happens at once, and its result would be stored instead.
        arrays, rngs = jax.tree.map(jnp.asarray, variables), classifier.streams()
        with nn.intercept_methods(_by_block_kernel):
            return model.apply(arrays, inputs, method=classifier.scores_of, rngs=rngs)

    if type(model).__module__.startswith("hyperjax."):
        return scores
    # A user's model may need its batch size as a number, as `len(x)` does.
    return jax.vmap(lambda example: scores(example[None])[0])


def any_batch(like: np.ndarray) -> jax.ShapeDtypeStruct:
    (batch,) = jax.export.symbolic_shape("batch")
    return jax.ShapeDtypeStruct((batch, *like.shape[1:]), like.dtype)


def to_jax_export(function: Function, like: np.ndarray) -> bytes:
    """A `jax.export` artefact, for batches ``like`` that one but of any size."""
    export = jax.export.export(jax.jit(function), platforms=_PLATFORMS)
    return bytes(export(any_batch(like)).serialize())


def _by_block_kernel(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """The fast paths are chosen for a CPU, and a user's model may have our layers at any depth."""
    module = context.module
    is_ours = any(base.__module__.startswith("hyperjax.") for base in type(module).__mro__)
    if is_ours and module.scope is not None and getattr(module, "method", None) in METHODS:
        object.__setattr__(module, "method", "block")  # A bound module is a copy for this call.
    return call(*args, **kwargs)
