"""Inference on weights that are prepared once."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial

from hyperjax.checks import is_nnx
from hyperjax.layers import prepared
from hyperjax.models.classifier import Classifier
from hyperjax.models.unet import UNet

_ABSENT: Any = object()


def prepare(
    model: Any, variables: Any = _ABSENT, example: Any = _ABSENT, *others: Any, **options: Any
) -> Callable[..., Any]:
    """Returns a jitted ``inputs → outputs`` whose kernels are already expanded or transformed.

    A model of `hyperjax.models` gives scores ``(batch, classes)`` in [0, 1], with batch norm folded
    and no decoder. The U-Net, and any other module, gives what its ``__call__`` does. The backends
    are chosen for the shape of ``example``, but other batch sizes work too.

    ``others`` are examples of further inputs. ``options``, such as ``train=False`` or ``method=``,
    go to ``model.apply`` in every call; a call may replace those that are arrays.

    An NNX module holds its variables, so leave them out: ``prepare(model, example)``. The result
    runs a copy of it in evaluation mode, which later training does not change.

    >>> layer, x = hj.PHMDense(8), jnp.ones((1, 4))
    >>> hj.prepare(layer, layer.init(jax.random.key(0), x), x)(jnp.ones((5, 4))).shape
    (5, 8)
    >>> from flax import nnx
    >>> hj.prepare(hj.nnx.PHMDense(4, 8, rngs=nnx.Rngs(0)), x)(jnp.ones((5, 4))).shape
    (5, 8)
    """
    if is_nnx(type(model)):
        from hyperjax.nnx import prepared as nnx_prepared

        examples = [given for given in (variables, example, *others) if given is not _ABSENT]
        return nnx_prepared.prepare(model, *examples, **options)
    if variables is _ABSENT or example is _ABSENT:
        raise TypeError("prepare needs a linen model's variables, and then an example input.")
    if isinstance(model, Classifier) and not isinstance(model, UNet):
        options.setdefault("method", "scores")
    apply = functools.partial(model.apply, **options)

    @jax.jit
    def gather(variables: Any, *inputs: Any) -> Any:
        def run(variables: Any, **options: Any) -> Any:
            return apply(variables, *inputs, **options)

        weights, missed = prepared.gather(run, variables)
        if missed:
            warnings.warn(
                f"prepare: {', '.join(missed)} will build kernels in every call, because a lifted "
                "transform around them rewrites their variables or lets none out.",
                stacklevel=1,
            )
        return weights

    weights = gather(variables, example, *others)
    return Partial(jax.jit(apply), jax.device_put(prepared.merge(variables, weights)))
