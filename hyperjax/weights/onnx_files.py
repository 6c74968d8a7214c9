"""ONNX files, made by jax2onnx and tried in onnxruntime before anybody gets them."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hyperjax.errors import UserError
from hyperjax.version import VERSION
from hyperjax.weights.export import Function, any_batch
from hyperjax.weights.straight_line import straightened

INPUT, OUTPUT = "inputs", "scores"
_OPSET = 18
_TOLERANCE = 1e-3
_REMEDY = "A .jaxexport file takes any model."


def to_bytes(function: Function, trial: np.ndarray, metadata: Mapping[str, str]) -> bytes:
    """``function`` in float32, for batches like ``trial`` but of any size."""
    try:
        import jax2onnx
        import onnx
    except ImportError:
        raise UserError('ONNX files need an extra: pip install "hyperjax[onnx]".') from None

    batch = any_batch(trial)
    with _blaming_the_converter():
        graph = jax2onnx.to_onnx(
            straightened(function, batch),
            [batch],
            model_name="hyperjax",
            opset=_OPSET,
            input_names=[INPUT],
            output_names=[OUTPUT],
        )
        del graph.graph.value_info[:]  # Some of its shapes are wrong, and a runtime finds them all.
        _name_relus(graph.graph)
        graph.producer_name, graph.producer_version = "hyperjax", VERSION
        onnx.helper.set_model_props(graph, dict(metadata))
        content = graph.SerializeToString()
        error = _largest_error(content, function, trial)
    if not error <= _TOLERANCE:
        raise UserError(
            f"Converted to ONNX, this model's scores are off by {error:.2g}, so nothing was "
            f"written. {_REMEDY}"
        )
    return content


def _name_relus(graph: Any) -> None:
    """Turns ``Max(x, 0)`` into ``Relu``, which a runtime fuses with the convolution before it."""
    from onnx import TensorProto, numpy_helper

    scalars = [x for x in graph.initializer if not x.dims and x.data_type == TensorProto.FLOAT]
    zeros = {x.name: x for x in scalars if numpy_helper.to_array(x) == 0}
    for node in graph.node:
        if node.op_type == "Max" and len(node.input) == 2 and node.input[1] in zeros:
            node.op_type = "Relu"
            del node.input[1]
    for unused in zeros.keys() - {name for node in graph.node for name in node.input}:
        graph.initializer.remove(zeros[unused])


def _largest_error(content: bytes, function: Function, trial: np.ndarray) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with jax.default_matmul_precision("highest"):
        in_float32 = straightened(function, jax.ShapeDtypeStruct(trial.shape, trial.dtype))
        expected = np.asarray(jax.jit(in_float32)(trial))
    found = [session.run(None, {INPUT: batch})[0] for batch in (trial, trial[:1])]
    return float(np.max([np.abs(scores - expected[: len(scores)]).max() for scores in found]))


@contextlib.contextmanager
def _blaming_the_converter() -> Iterator[None]:
    # It logs a traceback for each of its plugins that this JAX cannot load, needed or not.
    levels = {logger: logger.level for logger in map(logging.getLogger, ("jax2onnx", "onnx_ir"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    # It also logs to the root, which Python would then give a handler that repeats our messages.
    silent = logging.NullHandler()
    logging.root.addHandler(silent)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Neither library has an error class of its own.
        cause = str(error).partition("\n")[0][:300]
        raise UserError(f"Cannot convert this model to ONNX: {cause}\n{_REMEDY}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        logging.root.removeHandler(silent)
