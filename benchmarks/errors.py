"""Measures each backend's rounding error in each dtype, against the block kernel in float64.

python -m benchmarks.errors
python -m benchmarks.errors --check    what users get, in float32; fails above 1e-4
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import hyperjax as hj
from hyperjax.backends import METHODS
from hyperjax.layers.linear import RealConv
from hyperjax.native import library

_LIMIT = 1e-4
# A column's title, with its dtype and its precision.
_COLUMNS = {dtype: (dtype, "highest") for dtype in ("float32", "bfloat16", "float16")}
_CHECKED = {"float32": ("float32", "highest"), "default precision": ("float32", "default")}
# A layer, its input's shape, and its methods.
_LAYERS: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...], tuple[str, ...]]] = {
    "quaternion 3×3": (
        lambda **options: hj.QuaternionConv(112, (3, 3), **options),
        (32, 16, 16, 112),
        METHODS[2:],
    ),
    "vectormap 3×3, stride 2": (
        lambda **options: hj.VectormapConv(180, (3, 3), strides=2, **options),
        (32, 16, 16, 90),
        ("block", "native"),
    ),
    "PHM 3×3": (
        lambda **options: hj.PHMConv(512, (3, 3), n=4, **options),
        (32, 8, 8, 512),
        ("block", "native", "factored"),
    ),
    "CapsNet's 9×9": (
        lambda **options: RealConv(256, (9, 9), strides=2, padding="VALID", **options),
        (4, 20, 20, 256),
        ("block", "native"),
    ),
    "QCN's primary capsules": (
        hj.capsules.DensePrimaryCapsules,
        (4, 28, 28, 1),
        ("block", "native", "matmul"),
    ),
    "CapsNet's routing": (
        lambda **options: hj.capsules.RoutedCapsules(10, gain=0.33, **options),
        (4, 1152, 8),
        ("block", "native"),
    ),
}


def value_and_gradients(layer: Any, variables: Any, x: jax.Array) -> tuple[Any, Any]:
    y, backward = jax.vjp(layer.apply, variables, x)
    return y, backward(jax.random.normal(jax.random.key(2), y.shape, jnp.float32).astype(y.dtype))


def worst_error(found: Any, exact: Any) -> float:
    """The largest error in any array, as a share of that array's largest entry."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True)
    return max(float(np.abs(np.float64(a) - b).max() / np.abs(b).max()) for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check
    columns = _CHECKED if is_check else _COLUMNS
    row, worst = "{:<42}" + "{:>20}" * len(columns), 0.0
    run = jax.jit(value_and_gradients, static_argnums=0)
    print(row.format("value / gradients", *columns))
    for name, (make, shape, methods) in _LAYERS.items():
        if is_check:
            methods = ("auto", *(method for method in methods if method.startswith("factored")))
        x = jax.random.normal(jax.random.key(0), shape)
        variables = jax.jit(make().init)(jax.random.key(1), x)
        with jax.enable_x64():
            exact = jax.device_get(run(make(method="block", dtype=jnp.float64), variables, x))
        for method in methods:
            if method == "native" and not library.in_use():
                continue
            errors = {}
            for title, (dtype, precision) in columns.items():
                found = run(make(method=method, dtype=dtype, precision=precision), variables, x)
                errors[title] = list(map(worst_error, found, exact))
            worst = np.max([worst, *errors["float32"]])  # Which, unlike max, keeps a NaN.
            cells = (" / ".join(f"{error:.0e}" for error in pair) for pair in errors.values())
            print(row.format(f"{name}, {method}", *cells), flush=True)
    print(f"The largest error in float32 is {worst:.0e}. The limit is {_LIMIT:.0e}.")
    return int(not worst < _LIMIT)


if __name__ == "__main__":
    sys.exit(main())
