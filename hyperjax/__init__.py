"""Hypercomplex and capsule networks for JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from hyperjax import algebra, capsules, functional, initializers, models, testing
from hyperjax.functional.components import (
    concatenate,
    conjugate,
    lift_image,
    magnitude_pool,
    norm,
    product,
    split,
)
from hyperjax.inference import prepare
from hyperjax.layers.adapter import PHMAdapter
from hyperjax.layers.attention import HyperAttention
from hyperjax.layers.dropout import HyperDropout
from hyperjax.layers.linear import (
    HyperConv,
    HyperConvTranspose,
    HyperDense,
    PHMConv,
    PHMConvTranspose,
    PHMDense,
    QuaternionConv,
    QuaternionConvTranspose,
    QuaternionDense,
    QuaternionRotationConv,
    QuaternionRotationConvTranspose,
    QuaternionRotationDense,
    VectormapConv,
    VectormapConvTranspose,
    VectormapDense,
)
from hyperjax.layers.norms import HyperBatchNorm, WhiteningBatchNorm
from hyperjax.layers.recurrent import HyperGRUCell, HyperLSTMCell, HyperRNN
from hyperjax.layers.rules import PHMRule
from hyperjax.models.classifier import Batch, Classifier
from hyperjax.version import VERSION
from hyperjax.weights.compression import Converted, convert
from hyperjax.weights.conversion import Fit, ModelFit, from_real, to_real
from hyperjax.weights.torch_import import from_torch

if TYPE_CHECKING:
    from hyperjax import data as data
    from hyperjax import nnx as nnx
    from hyperjax import tasks as tasks
    from hyperjax.results.compare import compare as compare
    from hyperjax.results.report import report as report
    from hyperjax.results.summary import summary as summary
    from hyperjax.tasks import Task as Task
    from hyperjax.training.run import train as train
    from hyperjax.training.trained import load as load

__version__ = VERSION

__all__ = [
    "Batch",
    "Classifier",
    "Converted",
    "Fit",
    "HyperAttention",
    "HyperBatchNorm",
    "HyperConv",
    "HyperConvTranspose",
    "HyperDense",
    "HyperDropout",
    "HyperGRUCell",
    "HyperLSTMCell",
    "HyperRNN",
    "ModelFit",
    "PHMAdapter",
    "PHMConv",
    "PHMConvTranspose",
    "PHMDense",
    "PHMRule",
    "QuaternionConv",
    "QuaternionConvTranspose",
    "QuaternionDense",
    "QuaternionRotationConv",
    "QuaternionRotationConvTranspose",
    "QuaternionRotationDense",
    "VectormapConv",
    "VectormapConvTranspose",
    "VectormapDense",
    "WhiteningBatchNorm",
    "algebra",
    "capsules",
    "concatenate",
    "conjugate",
    "convert",
    "from_real",
    "from_torch",
    "functional",
    "initializers",
    "lift_image",
    "magnitude_pool",
    "models",
    "norm",
    "prepare",
    "product",
    "split",
    "testing",
    "to_real",
]

_LOADED_ON_USE = {
    "Task": "tasks",
    "compare": "results.compare",
    "load": "training.trained",
    "report": "results.report",
    "summary": "results.summary",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    # These bring in NNX, Optax, Orbax and Pillow, which users of linen's layers do not need.
    if name in ("data", "nnx", "tasks"):
        return importlib.import_module(f"hyperjax.{name}")
    if module := _LOADED_ON_USE.get(name):
        return getattr(importlib.import_module(f"hyperjax.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
