"""Conversion between hypercomplex layers or models, in linen or NNX, and Flax's real ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.checks import is_nnx
from hyperjax.layers.base import Layer
from hyperjax.weights import single_layers, sites, whole_models
from hyperjax.weights.single_layers import relative_error


class Fit(NamedTuple):
    """A layer's ``params``, and their ``error``: ``‖fitted − kernel‖ / ‖kernel‖`` over all entries.

    >>> fit = hj.from_real(hj.HyperDense(2, algebra="complex"), {"kernel": np.diag([1.0, 0.0])})
    >>> round(fit.error, 3)
    0.707
    """

    params: dict[str, jax.Array]
    error: float


class ModelFit(NamedTuple):
    """A model's ``variables``, the ``error`` over all fitted kernels, and the layers' ``errors``.

    >>> import flax.linen as nn
    >>> model = nn.Sequential([hj.HyperDense(2, algebra="complex")])
    >>> real = {"params": {"layers_0": {"kernel": np.eye(2)}}}
    >>> hj.from_real(model, real, np.ones(2)).errors
    {'layers_0': 0.0}
    """

    variables: dict[str, Any]
    error: float
    errors: dict[str, float]


def to_real(
    layer: Any, params: Mapping[str, Any] | None = None, *inputs: Any, **options: Any
) -> dict[str, Any]:
    """The parameters with which Flax's `Dense`, `Conv` or `ConvTranspose` equals ``layer``.

    ``kernel`` is ``(*window, in, out)``. The real layer takes the same fields, but no ``mask``,
    which is folded in, and no groups: Flax groups other channels, so the kernel is spelled out with
    zeros. For a layer with a shared rule, add that ``"rule"`` to ``params``.

    ``to_real(model, variables, *inputs, **options)`` does so for every layer of a linen model, and
    gives all the variables. ``inputs`` and ``options`` are as for ``model.init``, which is only
    traced. An NNX layer or model needs no other argument, and gives a dict for `flax.nnx.update`.
    The updates of `hyperjax.nnx.add_adapters` are merged into it.

    >>> params = {"kernel": jnp.array([1.0, 2.0]).reshape(2, 1, 1)}
    >>> hj.to_real(hj.HyperDense(2, algebra="complex", use_bias=False), params)["kernel"].tolist()
    [[1.0, 2.0], [-2.0, 1.0]]
    """
    if isinstance(layer, Layer) and not (inputs or options):
        return single_layers.expand(layer, single_layers.as_params(layer, params))
    if _is_adapted(layer):
        layer, params = _merged(layer, params), None
    survey = _survey(layer, inputs, options)
    source = layer if params is None and is_nnx(type(layer)) else params
    variables = _flat(layer, source)
    if any(place[-2:-1] == ("adapter",) for place in variables.keys() - survey.variables.keys()):
        raise ValueError("to_real: these variables hold adapters, so add them to the model too.")
    return unflatten_dict(whole_models.expand(survey, variables) | _bare(layer, source, survey))


def from_real(layer: Any, params: Any, *inputs: Any, **options: Any) -> Any:
    """The `Fit` that brings ``layer`` nearest to a real layer, in the Frobenius norm.

    ``params`` holds a ``kernel (*window, in, out)`` without groups, and perhaps a ``bias``. A fixed
    rule takes least squares. For a learned rule the best Kronecker sum is the truncated SVD of the
    matrix that has one block in each row (Van Loan and Pitsianis, 1993). With a ``rank``,
    alternating least squares finds a local optimum.

    ``from_real(model, variables, *inputs, **options)`` gives the `ModelFit` of a linen model to the
    variables of a real one whose layers have the same names. An NNX layer or model needs no inputs,
    and takes the real module or its state. Give the result to `flax.nnx.update`.

    >>> kernel = np.kron([[1, 2], [3, 4]], np.arange(6).reshape(2, 3))
    >>> fit = hj.from_real(hj.PHMDense(6, n=2), {"kernel": kernel})
    >>> fit.params["kernel"].shape, fit.error < 1e-6
    ((2, 2, 3), True)
    """
    if _is_adapted(params) and not _is_adapted(layer):
        params = _merged(params)
    if isinstance(layer, Layer) and not (inputs or options):
        return _fit_layer(layer, layer, params, None)
    if is_nnx(type(layer)) and hasattr(layer, "_twin"):
        real = unflatten_dict(_flat(layer, params))
        return _fit_layer(layer, layer._twin(), real, layer.in_features)
    survey, real = _survey(layer, inputs, options), _flat(layer, params)
    whole_models.require_real_twin(survey, real)
    variables, fits = whole_models.fit(survey, real)
    variables |= _bare(layer, params, survey)
    return ModelFit(
        unflatten_dict({place: jnp.asarray(array) for place, array in variables.items()}),
        relative_error(*(fit for stack in fits.values() for fit in stack)),
        {sites.name_of(place): relative_error(*stack) for place, stack in fits.items()},
    )


def _fit_layer(layer: Any, twin: Layer, params: Any, inputs: int | None) -> Fit:
    params = single_layers.as_params(twin, params, "kernel")
    if _is_adapted(layer):
        raise twin._error(single_layers.UNMERGED)
    if getattr(layer, "shared_rule", None) is not None:
        raise twin._error("a shared_rule is fitted to all its layers, so convert the whole model.")
    single_layers.require_real_shape(twin, jnp.shape(params["kernel"]), inputs)
    fitted = single_layers.fit(twin, params)
    return Fit(jax.tree.map(jnp.asarray, fitted.params), relative_error(fitted))


def _is_adapted(model: Any) -> bool:
    if not is_nnx(type(model)):
        return False
    from hyperjax.nnx.updates import adapted_layers

    return bool(adapted_layers(model))


def _merged(model: Any, variables: Any = None) -> Any:
    """A copy of an NNX model with ``variables``, and with its updates added to its kernels."""
    from flax import nnx

    from hyperjax.nnx.updates import merge_adapters

    copy = nnx.clone(model)
    if variables is not None:
        nnx.update(copy, variables)
    merge_adapters(copy)
    return copy


def _survey(model: Any, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> sites.Survey:
    if is_nnx(type(model)):
        return sites.of_nnx(model)
    if not (isinstance(model, nn.Module) and (inputs or options)):
        raise ValueError(
            "Conversion needs a hypercomplex layer, or a model and an example of its input; "
            f"got {type(model).__name__}."
        )
    return sites.of_linen(lambda key: model.init(key, *inputs, **options))


def _bare(model: Any, source: Any, survey: sites.Survey) -> sites.Flat:
    is_of_nnx = is_nnx(type(model)) and not isinstance(source, dict)
    return sites.bare_arrays(source, survey) if is_of_nnx else {}


def _flat(model: Any, variables: Any) -> sites.Flat:
    if is_nnx(type(model)):
        if not isinstance(variables, dict):
            return sites.nnx_variables(variables)
    elif not isinstance(variables, Mapping) or "params" not in variables:
        found = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise ValueError(f"A model's variables must have 'params'; got {found}.")
    return flatten_dict(nn.unbox(variables))
