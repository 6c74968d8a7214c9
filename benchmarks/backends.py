"""Times each method's gradients beside the block kernel's, on layers where different ones win.

python -m benchmarks.backends
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

import hyperjax as hj
from hyperjax.backends import METHODS
from hyperjax.native import library

_ROUNDS = 7
_LAYERS = {
    "3×3 of 128": (hj.QuaternionConv(128, (3, 3)), (16, 32, 32, 128)),
    "3×3 of 512": (hj.QuaternionConv(512, (3, 3)), (16, 8, 8, 512)),
    "3×3×3 of 64": (hj.QuaternionConv(64, (3, 3, 3)), (2, 16, 16, 16, 64)),
    "1×1×1 of 2,048": (hj.QuaternionConv(2048, (1, 1, 1)), (2, 4, 4, 4, 2048)),
    "3×3 of 128, dilated": (hj.QuaternionConv(128, (3, 3), kernel_dilation=2), (8, 32, 32, 128)),
    "PHM dense of 2,048": (hj.PHMDense(2048), (8, 2048)),
}


def _step(layer: Any, x: jax.Array) -> Callable[[], Any]:
    variables = jax.jit(layer.init)(jax.random.key(1), x)
    gradients = jax.jit(jax.grad(lambda *both: (layer.apply(*both) ** 2).sum(), (0, 1)))
    jax.block_until_ready(gradients(variables, x))
    return lambda: jax.block_until_ready(gradients(variables, x))


def _processor_seconds(step: Callable[[], Any]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def main() -> None:
    methods = [m for m in METHODS if m != "tuned" and (m != "native" or library.in_use())]
    print("Layer", "Input", *methods, sep=" | ")
    for name, (layer, shape) in _LAYERS.items():
        x, is_learned = jax.random.normal(jax.random.key(0), shape), isinstance(layer, hj.PHMDense)
        own = [method for method in methods if not (is_learned and method.startswith("factored"))]
        steps = {method: _step(layer.clone(method=method), x) for method in own}
        rounds = [{m: _processor_seconds(s) for m, s in steps.items()} for _ in range(_ROUNDS)]
        speeds = {m: f"{statistics.median(r['block'] / r[m] for r in rounds):.1f}" for m in steps}
        cells = (speeds.get(method, "") for method in methods)
        print(name, "×".join(map(str, shape)), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
