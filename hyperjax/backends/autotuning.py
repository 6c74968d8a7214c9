"""``method="tuned"``: times a layer's backends on the device, and keeps the fastest."""

import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hyperjax.backends.base import default_device
from hyperjax.caches import DiskCache
from hyperjax.checks import is_sized
from hyperjax.native import library
from hyperjax.version import VERSION

log = logging.getLogger("hyperjax")

# A backend may err this many times as much as the block kernel does, or by this many roundings.
_ERROR_FACTOR, _ROUNDINGS = 3, 400
_ROUNDS, _SECONDS_IN_A_TURN = 3, 0.02
# A backend that is this many times slower than the best gets no further turn.
_HOPELESS = 2
_CACHE = DiskCache("tuned", 4 << 20)  # Thousands of layers.

# Takes a layer's description and a function that measures, and gives the layer's method.
Decide = Callable[[str, Callable[[], str]], str]
_decide = contextvars.ContextVar[Decide]("decide", default=lambda _, measure: measure())


class Benchmark(NamedTuple):
    """The ways to compute one layer.

    Attributes:
        layer: Describes it, but for its batch. Layers that are described alike share a choice,
            which work folders keep under this text. So rewording it loses their choices.
        methods: The candidates, "block" among them.
        compute: ``(method, precision, *operands) → result``.
        operands: Arrays, of which only the types matter. The first has the batch.
        precision: The layer's.
        needs_input_gradient: Whether the first operand's gradient is timed too.
    """

    layer: str
    methods: Sequence[str]
    compute: Callable[..., jax.Array]
    operands: Sequence[Any]
    precision: lax.PrecisionLike
    needs_input_gradient: bool = True


@contextlib.contextmanager
def decided_by(decide: Decide) -> Iterator[None]:
    """Lets a run record its choices, and hold to them."""
    token = _decide.set(decide)
    try:
        yield
    finally:
        _decide.reset(token)


def choose(benchmark: Benchmark) -> str:
    """The winning method. This is called while a program is traced."""
    x = benchmark.operands[0]
    if not is_sized(x.shape):
        return "block"  # Open sizes, under jax.export, leave nothing to time.
    precision = benchmark.precision or jax.config.values["jax_default_matmul_precision"]
    mesh = jax.typeof(x).sharding.mesh
    shares = math.prod(mesh.shape[axis] for axis in mesh.axis_names if axis not in mesh.manual_axes)
    share = jax.ShapeDtypeStruct((math.ceil(len(x) / shares), *x.shape[1:]), x.dtype)
    operands = [share, *benchmark.operands[1:]]
    layer = f"{benchmark.layer}, {x.dtype}, precision {precision or 'default'}"
    benchmark = benchmark._replace(layer=layer, operands=operands, precision=precision)

    method = _decide.get()(layer, lambda: _cached(benchmark, default_device()))
    # A recorded choice may come from another machine.
    return method if method in benchmark.methods else "auto"


def _cached(benchmark: Benchmark, device: Any) -> str:
    versions = VERSION, jax.__version__, device.client.platform_version
    machine = device.device_kind, os.cpu_count(), library.in_use(), *versions
    batch = benchmark.operands[0].shape[0]
    subject = repr((machine, benchmark.layer, batch, list(benchmark.methods)))
    if (known := (_CACHE.get(subject) or b"").decode()) in benchmark.methods:
        return known

    def outside_the_trace(is_x64: bool) -> str:
        with jax.default_device(device), jax.enable_x64(is_x64):
            return _measure(benchmark)

    # What is being traced, and on which mesh, is state of this thread. Another can run programs.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        method = thread.submit(outside_the_trace, jax.config.values["jax_enable_x64"]).result()
    _CACHE.set(subject, method.encode())
    return method


def _measure(benchmark: Benchmark) -> str:
    rng = np.random.default_rng(0)
    operands = [
        jnp.asarray(rng.standard_normal(a.shape, np.float32), a.dtype) for a in benchmark.operands
    ]
    wide = jnp.promote_types(operands[0].dtype, jnp.float32)
    exactly = jax.jit(benchmark.compute, static_argnums=(0, 1))
    exact = exactly("block", "highest", *(operand.astype(wide) for operand in operands))
    gradient = jnp.asarray(rng.standard_normal(exact.shape, np.float32), operands[0].dtype)

    steps, errors, largest = {}, {}, float(jnp.abs(exact).max())
    for method in benchmark.methods:
        step = functools.partial(_step(benchmark, method), operands, gradient)
        try:
            # Unlike XLA's, NumPy's maximum never passes over a NaN.
            errors[method] = float(np.abs(np.asarray(step()[0] - exact)).max() / largest)
        except jax.errors.JaxRuntimeError as error:
            if method == "block" or "RESOURCE_EXHAUSTED" not in str(error):
                raise
        else:
            steps[method] = step
    limit = max(_ERROR_FACTOR * errors["block"], _ROUNDINGS * float(jnp.finfo(wide).eps))
    seconds = _best_times(
        {m: step for m, step in steps.items() if m == "block" or errors[m] <= limit}
    )
    best = min(seconds, key=seconds.__getitem__)
    speed = seconds["block"] / seconds[best]
    log.info("Tuned %s: %s, at %.1f× the block kernel's speed.", benchmark.layer, best, speed)
    return best


def _step(benchmark: Benchmark, method: str) -> Callable[..., Any]:
    """A forward and a backward pass."""
    forward = functools.partial(benchmark.compute, method, benchmark.precision)
    still = 0 if benchmark.needs_input_gradient else 1

    @jax.jit
    def both(operands: Sequence[jax.Array], gradient: jax.Array) -> Any:
        result, backward = jax.vjp(functools.partial(forward, *operands[:still]), *operands[still:])
        return result, backward(gradient)

    return both


def _best_times(steps: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Each step's best time. They take turns, so that a busy device slows them alike."""
    seconds = dict.fromkeys(steps, math.inf)
    for _ in range(_ROUNDS):
        for method, step in steps.items():
            known = seconds[method]
            if math.isfinite(known) and known > _HOPELESS * min(seconds.values()):
                continue
            # Calls are queued, as in training, so that the time to launch one does not count.
            calls, start = max(1, math.ceil(_SECONDS_IN_A_TURN / known)), time.perf_counter()
            for _ in range(calls):
                result = step()
            jax.block_until_ready(result)
            seconds[method] = min(known, (time.perf_counter() - start) / calls)
    return seconds
