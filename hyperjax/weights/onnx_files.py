"""ONNX files, made by jax2onnx and tried in onnxruntime before anybody gets them.

jax2onnx replaces parts of JAX and Flax while it traces, and its replacements take fewer arguments.
It also stops at an operation that it lacks, even one whose result is never used. So it is shown
the model only as one flat sequence of JAX's primitives in float32.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from hyperjax.errors import UserError
from hyperjax.version import VERSION
from hyperjax.weights.export import Function, any_batch

INPUTS, OUTPUT = ("inputs", "lengths"), "scores"
_OPSET = 18
_TOLERANCE = 1e-3
_REMEDY = "A .jaxexport file takes any model."
_HALF_TYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
_POOLS = {"reduce_window_max": (lax.max, -np.inf), "reduce_window_sum": (lax.add, 0.0)}


def to_bytes(function: Function, trial: Sequence[np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """``function`` in float32, for arguments like ``trial`` but of any batch size."""
    try:
        import jax2onnx
        import onnx
    except ImportError:
        raise UserError('ONNX files need an extra: pip install "hyperjax[onnx]".') from None

    batch = any_batch(trial)
    with _converter_errors():
        graph = jax2onnx.to_onnx(
            inlined(function, *batch),
            batch,
            model_name="hyperjax",
            opset=_OPSET,
            input_names=INPUTS[: len(trial)],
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


def _largest_error(content: bytes, function: Function, trial: Sequence[np.ndarray]) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with jax.default_matmul_precision("highest"):
        in_float32 = inlined(function, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in trial))
        expected = np.asarray(jax.jit(in_float32)(*trial))
    errors = []
    for count in (len(expected), 1):
        (found,) = session.run(
            None, {name: x[:count] for name, x in zip(INPUTS, trial, strict=False)}
        )
        errors.append(np.abs(found - expected[:count]).max())
    return float(np.max(errors) / max(1, np.abs(expected).max()))  # Values may be in any unit.


@contextlib.contextmanager
def _converter_errors() -> Iterator[None]:
    """Silences the converter's logs, and turns its failures into a `UserError`."""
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


# The model as a flat sequence of primitives.


def inlined(function: Function, *arguments: jax.ShapeDtypeStruct) -> Function:
    """``function`` with its calls inlined, its loops unrolled, and all that is unused left out."""
    with jax.disable_jit():  # Which unrolls loops.
        nested = jax.make_jaxpr(function)(*arguments)
    # Only once the calls are inlined does it show which of their results are unused.
    flat = jax.make_jaxpr(functools.partial(_replay, nested))(*arguments)
    return lambda *given: _replay(flat, *given)[0]


def _replay(program: Any, *arguments: Any) -> list[Any]:
    is_closed = isinstance(program, ClosedJaxpr)
    jaxpr, constants = (program.jaxpr, program.consts) if is_closed else (program, [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, Literal) else values[variable]
        return np.asarray(value, np.float32) if _is_half(variable.aval.dtype, value) else value

    for equation in _needed(jaxpr):
        results = _apply(equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _is_half(dtype: Any, value: Any) -> bool:
    return dtype in _HALF_TYPES and not isinstance(value, jax.core.Tracer)


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    live = {variable for variable in jaxpr.outvars if not isinstance(variable, Literal)}
    needed = []
    for equation in reversed(jaxpr.eqns):
        if live.intersection(equation.outvars):
            needed.append(equation)
            live |= {variable for variable in equation.invars if not isinstance(variable, Literal)}
    return needed[::-1]


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    primitive, options = equation.primitive, equation.params
    if platforms := options.get("branches_platforms"):
        return _replay(options["branches"][platforms.index(None)], *operands[1:])
    if "call_jaxpr" in options:
        return _replay(options["call_jaxpr"], *operands)
    if primitive.name in ("jit", "remat2"):
        return _replay(options["jaxpr"], *operands)
    if primitive.name == "pad":
        return [_padded(operands[0], operands[1], options["padding_config"])]
    if primitive.name == "stack":
        return [
            lax.concatenate(
                [lax.expand_dims(x, [options["axis"]]) for x in operands], options["axis"]
            )
        ]
    if primitive.name == "rem" and jnp.result_type(operands[0]).kind == "i":
        # The converter's own needs a fixed batch size. Reversing padded sequences takes it.
        return [lax.sub(operands[0], lax.mul(lax.div(*operands), operands[1]))]
    if primitive.name in _POOLS and max(options["base_dilation"]) == 1:
        return [_pooled(operands[0], *_POOLS[primitive.name], options)]

    options = {name: _widened(option) for name, option in options.items()}
    if primitive.name == "conv_general_dilated":
        operands[0], options = _with_plain_input(operands[0], options)
    if primitive.name == "dot_general":
        operands, options = _with_contraction(operands, options)
    has_bits = any(getattr(x.aval, "dtype", None) == np.uint32 for x in equation.invars)
    if has_bits or primitive.name.startswith("random_"):  # The streams of evaluation are fixed.
        with jax.ensure_compile_time_eval():
            results = primitive.bind(*operands, **options)
    else:
        results = primitive.bind(*operands, **options)
    return results if primitive.multiple_results else [results]


def _padded(x: jax.Array, value: Any, edges: Sequence[tuple[int, int, int]]) -> jax.Array:
    """`jax.lax.pad`, which the converter takes only where the batch size is fixed."""

    def filling(like: jax.Array, axis: int, size: int) -> jax.Array:
        return lax.full((*like.shape[:axis], size, *like.shape[axis + 1 :]), value, like.dtype)

    for axis, (before, after, between) in enumerate(edges):
        if between:
            apart = lax.expand_dims(x, [axis + 1])
            spread = lax.concatenate([apart, filling(apart, axis + 1, between)], axis + 1)
            x, after = lax.collapse(spread, axis, axis + 2), after - between
        if before > 0:
            x = lax.concatenate([filling(x, axis, before), x], axis)
        if after > 0:
            x = lax.concatenate([x, filling(x, axis, after)], axis)
        if min(before, after) < 0:
            x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
    return x


def _with_plain_input(x: jax.Array, options: dict[str, Any]) -> tuple[jax.Array, dict[str, Any]]:
    """Spreads out a transposed convolution's input first. The converter gets its size wrong."""
    padding, dilation = options["padding"], options["lhs_dilation"]
    if all(step == 1 and min(pair) >= 0 for step, pair in zip(dilation, padding, strict=True)):
        return x, options
    edges = [(0, 0, 0)] * x.ndim
    for index, axis in enumerate(options["dimension_numbers"].lhs_spec[2:]):
        edges[axis] = (*padding[index], dilation[index] - 1)
    plain = {"padding": ((0, 0),) * len(padding), "lhs_dilation": (1,) * len(padding)}
    return _padded(x, 0, edges), options | plain


def _with_contraction(
    operands: list[Any], options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Gives an outer product an axis of 1 to sum over. The converter repeats its batch axes."""
    (summed, _), batch = options["dimension_numbers"]
    if summed or not batch[0]:
        return operands, options
    numbers = tuple((np.ndim(x),) for x in operands), batch
    return [lax.expand_dims(x, [-1]) for x in operands], options | {"dimension_numbers": numbers}


def _pooled(x: jax.Array, combine: Any, neutral: float, options: Mapping[str, Any]) -> jax.Array:
    """`jax.lax.reduce_window`. The converter's pools have more axes than onnxruntime takes."""
    x = _padded(x, neutral, [(before, after, 0) for before, after in options["padding"]])
    axes = (options[f"window_{name}"] for name in ("dimensions", "strides", "dilation"))
    for axis, (window, stride, step) in enumerate(zip(*axes, strict=True)):
        if window == stride == 1:
            continue
        span = x.shape[axis] - (window - 1) * step
        starts = range(0, window * step, step)
        taps = [lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]
        x = functools.reduce(combine, taps)
    return x


def _widened(option: Any) -> Any:
    is_half = isinstance(option, np.dtype) and option in _HALF_TYPES
    return np.dtype(np.float32) if is_half else option
