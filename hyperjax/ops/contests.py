"""What ``method="tuned"`` times, for each kind of layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.ops import plan, product, tuning
from hyperjax.ops.finish import Finish
from hyperjax.ops.geometry import Axis


def for_product(
    x: jax.Array,
    rule: jax.Array,
    kernel: jax.Array,
    problem: plan.Problem,
    precision: lax.PrecisionLike,
) -> str:
    """The fastest method for a dense layer or a convolution."""
    algebra, geometry = problem.algebra, problem.geometry

    def compute(method: str, precision: Any, x: jax.Array, kernel: jax.Array, *learned: Any) -> Any:
        tensor = jnp.asarray(algebra.rule, rule.dtype) if algebra else learned[0]
        chosen = plan.choose(method, problem._replace(dtype=x.dtype))
        return product.multiply(x, tensor, kernel, None, Finish(), geometry, chosen, precision)

    parts = [
        algebra.name if algebra else f"learned rule of {problem.n}",
        f"{problem.inputs} to {problem.outputs} channels",
        *([f"{geometry.groups} groups"] if geometry.groups > 1 else []),
        *([" × ".join(map(_describe, geometry.axes))] if geometry.axes else []),
        *([f"mask {problem.mask_shape}"] if problem.mask_shape else []),
    ]
    operands = [x, kernel] if algebra else [x, kernel, rule]
    methods = plan.candidates(problem)
    return tuning.choose(tuning.Contest(", ".join(parts), methods, compute, operands, precision))


def _describe(axis: Axis) -> str:
    unusual = [f"{k} {v}" for k, v in axis._asdict().items() if v != Axis._field_defaults.get(k, v)]
    return "[" + ", ".join([f"{axis.window} of {axis.size}", *unusual]) + "]"
