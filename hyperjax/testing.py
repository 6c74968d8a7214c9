"""The assertions that hyperjax tests itself with, for your own algebras and layers.

They are seeded, need no test framework, and raise `AssertionError`.

>>> hj.testing.assert_laws(hj.algebra.OCTONION, associative=False, alternative=True)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from hyperjax.algebra import Algebra
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.checks import is_nnx, require_real
from hyperjax.layers.linear import LinearLayer
from hyperjax.weights.conversion import to_real

__all__ = [
    "assert_adjoint",
    "assert_close",
    "assert_function",
    "assert_half_precision",
    "assert_initial_variance",
    "assert_laws",
    "assert_layer",
    "random_like",
]

_Function = Callable[..., Any]
# For central differences in float64, whose error is then about 1e-10.
_STEP = 1e-6


def random_like(tree: Any, seed: int = 0) -> Any:
    """Standard normal NumPy arrays, with the shapes and types of ``tree``'s leaves.

    Fresh parameters hide faults: a zero bias looks the same whether or not it is added.

    >>> shapes = jax.eval_shape(hj.QuaternionDense(8).init, jax.random.key(0), jnp.ones(4))
    >>> hj.testing.random_like(shapes)["params"]["bias"].shape
    (8,)
    """
    rng = np.random.default_rng(seed)

    def draw(leaf: Any) -> np.ndarray:
        values = rng.standard_normal(leaf.shape)
        if np.iscomplexobj(leaf):
            return ((values + 1j * rng.standard_normal(leaf.shape)) / 2**0.5).astype(leaf.dtype)
        return values.astype(leaf.dtype)

    return jax.tree.map(draw, tree)


def assert_close(actual: Any, expected: Any, tolerance: float = 1e-4, what: str = "value") -> None:
    """Asserts ``max |actual − expected| ≤ tolerance · max |expected|`` for each leaf of two trees.

    Shapes must be equal, and NaN and infinity never pass.

    >>> hj.testing.assert_close(np.array([1000.0, 0.01]), np.array([1000.0, 0.0]))
    """
    found, wanted = (str(jax.tree.structure(tree)) for tree in (actual, expected))
    if found != wanted:
        raise AssertionError(f"{what} has the structure {found}, not {wanted}.")
    pairs = zip(jax.tree.leaves_with_path(_wide(actual)), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        name, theirs = what + jax.tree_util.keystr(path), _wide(theirs)
        if ours.shape != theirs.shape:
            raise AssertionError(f"{name} has shape {ours.shape}, not {theirs.shape}.")
        error, scale = np.abs(ours - theirs).max(initial=0), np.abs(theirs).max(initial=0)
        _require_small(name, error, scale, tolerance)


def assert_laws(algebra: Algebra | str, **laws: bool) -> None:
    """Asserts that each law that is named holds (True) or fails (False), on random elements.

    The laws are ``unital`` (component 0 is the identity), ``commutative``, ``associative``,
    ``alternative`` (``(a a) b = a (a b)`` and ``(b a) a = b (a a)``) and ``norms_multiply``
    (``|a b| = |a| |b|``, in the Euclidean norm).

    >>> hj.testing.assert_laws("quaternion", commutative=False, norms_multiply=True)
    """
    algebra = as_algebra(algebra)
    a, b, c = np.random.default_rng(0).standard_normal((3, 8, algebra.n))
    one, norm = np.eye(algebra.n)[[0] * len(a)], np.linalg.vector_norm

    def times(w: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.einsum("coi,bc,bi->bo", algebra.rule, w, x)

    sides = {
        "unital": ([times(one, a), times(a, one)], [a, a]),
        "commutative": (times(a, b), times(b, a)),
        "associative": (times(times(a, b), c), times(a, times(b, c))),
        "alternative": (
            [times(times(a, a), b), times(times(b, a), a)],
            [times(a, times(a, b)), times(b, times(a, a))],
        ),
        "norms_multiply": (norm(times(a, b), axis=1), norm(a, axis=1) * norm(b, axis=1)),
    }
    if not laws or laws.keys() - sides.keys():
        raise ValueError(f"Name one or more of {', '.join(sides)}; got {list(laws)}.")
    for law, expected in laws.items():
        left, right = np.array(sides[law])
        if (np.abs(left - right).max() <= 1e-5 * np.abs(right).max()) != expected:
            raise AssertionError(f"{algebra!r}: {law} is {not expected}, not {expected}.")


def assert_function(
    function: _Function,
    *args: Any,
    definition: _Function | None = None,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> None:
    """Asserts that ``function(*args)`` is right under `jax.jit`, `vmap`, `jvp` and `grad`.

    ``args`` are trees of real or complex arrays, and the result is one array. Values are compared
    with ``definition``, which gets NumPy arrays of float64, and derivatives with its central
    differences, along a random direction for each leaf. The default definition is ``function``
    itself, in float64.

    >>> hj.testing.assert_function(jnp.sin, np.arange(3.0), definition=np.sin)
    """

    def define(values: Any) -> np.ndarray:
        with jax.enable_x64():
            return _wide(reference(*_wide(values)))

    def slope(direction: Any) -> np.ndarray:
        ahead, behind = (define(_moved(args, direction, step)) for step in (_STEP, -_STEP))
        return (ahead - behind) / (2 * _STEP)

    @jax.jit
    def transform(args: Any, tangents: Any, cotangent: jax.Array, pair: Any) -> Any:
        value, forward = jax.linearize(function, *args)
        gradients = jax.linear_transpose(forward, *args)(cotangent.astype(value.dtype))
        return value, forward(*tangents), gradients, jax.vmap(function)(*pair)

    reference = definition or jax.jit(function)
    tangents, expected = random_like(args, seed + 1), define(args)
    cotangent, others = random_like(expected, seed + 2), _moved(args, tangents, 0.125)
    if (shape := jax.eval_shape(function, *args).shape) != expected.shape:
        raise AssertionError(f"value has shape {shape}, not {expected.shape}.")
    pair = jax.tree.map(lambda x, other: np.stack([x, other]).astype(x.dtype), args, others)
    with jax.default_matmul_precision("highest"):
        value, derivative, gradients, mapped = transform(args, tangents, cotangent, pair)

    assert_close(value, expected, tolerance)
    second = define(jax.tree.map(lambda x: x[1], pair))
    assert_close(mapped, np.stack([expected, second]), tolerance, "vmap")
    leaves, structure = jax.tree.flatten(tangents)
    slopes = [
        slope(jax.tree.unflatten(structure, [leaf * (j == k) for j, leaf in enumerate(leaves)]))
        for k in range(len(leaves))
    ]
    total = sum(slopes)
    assert_close(derivative, total, tolerance, "jvp")
    named = jax.tree.leaves_with_path(_wide(gradients))
    for (path, gradient), tangent, change in zip(named, leaves, slopes, strict=True):
        error = abs((np.sum(gradient * tangent) - np.sum(cotangent * change)).real)
        # A leaf that does not matter has a slope of mere rounding, which is no scale to judge by.
        scale = max(np.linalg.norm(change), 0.01 * np.linalg.norm(total))
        _require_small(f"gradient{jax.tree_util.keystr(path)}", error, scale, tolerance)


def assert_half_precision(
    function: _Function, *args: Any, dtype: DTypeLike = jnp.bfloat16, tolerance: float = 0.03
) -> None:
    """Asserts that with ``args`` in ``dtype``, the result has that type and stays near float32's.

    Gradients must be finite.

    >>> hj.testing.assert_half_precision(hj.capsules.squash, np.full(8, 300.0), dtype=jnp.float16)
    """

    @jax.jit
    def both(args: Any) -> Any:
        value, backward = jax.vjp(function, *args)
        exact = function(*jax.tree.map(lambda x: x.astype(jnp.float32), args))
        return value, exact, backward(jnp.ones_like(value))

    for leaf in jax.tree.leaves(args):
        require_real("assert_half_precision", leaf)
    name = jnp.dtype(dtype).name
    value, exact, gradients = both(jax.tree.map(lambda x: np.asarray(x).astype(dtype), args))
    if value.dtype != dtype:
        raise AssertionError(f"Arguments in {name} give a result in {value.dtype}.")
    assert_close(value, exact, tolerance, f"value in {name}")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(_wide(gradients))):
        raise AssertionError(f"A gradient in {name} is not finite.")


def assert_layer(
    layer: Any,
    x: ArrayLike,
    definition: _Function | None = None,
    *,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> None:
    """`assert_function` and `assert_half_precision` for a module, with random parameters.

    ``definition(params, x)`` is the layer in NumPy. A linen module may have no state but
    ``"params"``. An NNX module is left as it is, and the rest of its state stays fixed.

    >>> def definition(params, x):
    ...     y = (x[:2] + 1j * x[2:]) @ (params["kernel"][0] + 1j * params["kernel"][1])
    ...     return np.concatenate([y.real, y.imag]) + params["bias"]
    >>> hj.testing.assert_layer(hj.HyperDense(6, algebra="complex"), np.arange(4.0), definition)
    """
    apply, shapes = _nnx_parts(layer) if is_nnx(type(layer)) else _linen_parts(layer, x)
    params = random_like(shapes, seed)
    assert_function(apply, params, x, definition=definition, tolerance=tolerance, seed=seed)
    if not any(map(np.iscomplexobj, jax.tree.leaves((params, x)))):
        assert_half_precision(apply, params, x)


def assert_adjoint(
    forward: _Function, backward: _Function, x: ArrayLike, tolerance: float = 1e-4, seed: int = 0
) -> None:
    """Asserts ``⟨forward(u), v⟩ = ⟨u, backward(v)⟩``, for random ``u`` like ``x`` and random ``v``.

    >>> hj.testing.assert_adjoint(lambda u: jnp.roll(u, 1), lambda v: jnp.roll(v, -1), np.ones(5))
    """
    u, v = random_like((x, jax.eval_shape(forward, x)), seed)
    with jax.default_matmul_precision("highest"):
        image, pulled = _wide(jax.jit(lambda u, v: (forward(u), backward(v)))(u, v))
    if pulled.shape != u.shape:
        raise AssertionError(f"The adjoint gives shape {pulled.shape}, not {u.shape}.")
    error = abs(np.vdot(image, v) - np.vdot(u, pulled))
    _require_small("The adjoint's inner product", error, np.linalg.norm(image), tolerance)


def assert_initial_variance(
    layer: LinearLayer, x: ArrayLike, variance: float, tolerance: float = 0.1, seed: int = 0
) -> None:
    """Asserts that the mean square of the layer's fresh real kernel is near ``variance``.

    The kernel is that of `hyperjax.to_real`. It takes some thousands of weights to judge.

    >>> hj.testing.assert_initial_variance(hj.PHMDense(128), jnp.ones(256), 1 / 256)
    """
    draw = jax.jit(lambda key: to_real(layer, layer.init(key, x)["params"])["kernel"])
    found = np.mean(abs(_wide(draw(jax.random.key(seed)))) ** 2)
    _require_small("The initial variance", abs(found - variance), variance, tolerance)


def _linen_parts(layer: Any, x: ArrayLike) -> tuple[_Function, Any]:
    """The layer as a function of ``(params, x)``, and the shapes of ``params``."""
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x).get("params", {})
    return lambda params, x: layer.apply({"params": params}, x), shapes


def _nnx_parts(layer: Any) -> tuple[_Function, Any]:
    from flax import nnx

    def apply(params: Any, x: jax.Array) -> Any:
        copy = nnx.clone(layer)
        nnx.update(copy, jax.tree.map(jnp.asarray, params))
        return copy(x)

    return apply, nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def _wide(tree: Any) -> Any:
    def widen(leaf: ArrayLike) -> np.ndarray:
        return np.asarray(leaf).astype(np.complex128 if np.iscomplexobj(leaf) else np.float64)

    return jax.tree.map(widen, tree)


def _moved(tree: Any, direction: Any, step: float) -> Any:
    return jax.tree.map(lambda x, change: x + step * change, _wide(tree), _wide(direction))


def _require_small(what: str, error: Any, scale: Any, tolerance: float) -> None:
    if not (np.isfinite(error) and error <= tolerance * scale):
        raise AssertionError(
            f"{what} is off by {error:.3g}, which is more than {tolerance:g} of {scale:.3g}."
        )
