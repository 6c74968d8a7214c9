"""All of a model's variables, to and from those of its real twin. They are flat, by place."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.errors import UserError
from hyperjax.weights import mismatches, nearest, single_layers
from hyperjax.weights.single_layers import Fitted
from hyperjax.weights.sites import Flat, Place, Site, Survey, name_of, params_at

Index = tuple[int, ...]
_NAMES_ALIKE = "Both models must give their layers the same names."


def expand(survey: Survey, variables: Flat) -> Flat:
    _require_convertible(survey)
    own = _hypercomplex_places(survey)
    wanted = _shapes({place: survey.variables[place] for place in own})
    found = _shapes({place: variables[place] for place in own & variables.keys()})
    mismatches.require_none("to_real", found, wanted, "Give this model's own variables.")

    @jax.jit  # One program compiles sooner than each layer's operations would.
    def expand_all(arrays: Flat) -> Flat:
        return {
            (*place, name): array
            for place, site in survey.sites.items()
            for name, array in _expanded(site, place, arrays).items()
        }

    others = {place: array for place, array in variables.items() if place not in own}
    return others | expand_all({place: variables[place] for place in own})


def require_real_twin(survey: Survey, real: Flat) -> None:
    _require_convertible(survey)
    own = _hypercomplex_places(survey)
    wanted = _shapes({place: x for place, x in survey.variables.items() if place not in own})
    for place, site in survey.sites.items():
        wanted[name_of((*place, "kernel"))] = site.real_shape
        if (*place, "bias") in real:
            wanted[name_of((*place, "bias"))] = (*site.stack, site.layer.features)
    mismatches.require_none("from_real", _shapes(real), wanted, _NAMES_ALIKE)


def fit(survey: Survey, real: Flat) -> tuple[Flat, dict[Place, list[Fitted]]]:
    """``real``, with the layers of ``survey`` fitted, and the fits in each one's stack."""
    _require_convertible(survey)
    shared = _shared_rules(survey, real)
    variables, fits = dict(real), {}
    for place, site in survey.sites.items():
        known = np.outer(site.rows, site.columns)
        fits[place] = [
            single_layers.fit(site.layer, params, known, _rule_at(shared, site, index))
            for index, params in _unstacked(site, params_at(real, place))
        ]
        for name in params_at(real, place):
            del variables[*place, name]
        for name, first in fits[place][0].params.items():
            stacked = np.stack([each.params[name] for each in fits[place]])
            variables[*place, name] = stacked.reshape(*site.stack, *first.shape)
    for place, rule in shared.items():
        variables[place] = rule.astype(survey.variables[place].dtype)
    return variables, fits


def _require_convertible(survey: Survey) -> None:
    for place, site in survey.sites.items():
        if site.obstacle:
            name = name_of(place) or "The layer"
            raise UserError(f"{name} has no real twin to convert to or from: {site.obstacle}.")


def _expanded(site: Site, place: Place, variables: Flat) -> dict[str, jax.Array]:
    params = params_at(variables, place)
    if site.shared_rule:
        rule = variables[site.shared_rule]
        params["rule"] = jnp.broadcast_to(rule, (*site.stack, *rule.shape[-3:]))
    expand_one: Any = functools.partial(single_layers.expand, site.layer)
    for _ in site.stack:
        expand_one = jax.vmap(expand_one)
    real = expand_one(params)
    if not (site.rows.all() and site.columns.all()):
        real["kernel"] = real["kernel"][..., site.rows, :][..., site.columns]
    return real


def _unstacked(site: Site, real: Mapping[str, Any]) -> Iterator[tuple[Index, dict[str, Any]]]:
    """The real parameters of each layer of a stack, with zeros where the kernel meets padding."""
    for index in np.ndindex(site.stack):
        params = {name: np.asarray(array)[index] for name, array in real.items()}
        kernel = params["kernel"]
        padded = np.zeros((*kernel.shape[:-2], len(site.rows), len(site.columns)), kernel.dtype)
        padded[..., np.outer(site.rows, site.columns)] = kernel.reshape(*kernel.shape[:-2], -1)
        yield index, params | {"kernel": padded}


def _shared_rules(survey: Survey, real: Flat) -> dict[Place, np.ndarray]:
    """Each is the best for the blocks of all its layers, side by side."""
    blocks: dict[tuple[Place, Index], list[np.ndarray]] = {}
    rules = {}
    for place, site in survey.sites.items():
        if site.shared_rule is None:
            continue
        rules[site.shared_rule] = rule = np.zeros(survey.variables[site.shared_rule].shape)
        for index, params in _unstacked(site, params_at(real, place)):
            kernel = single_layers.real_kernel_of(site.layer, params)
            own = single_layers.as_blocks(site.layer, kernel).reshape(*rule.shape[-2:], 1, -1)
            blocks.setdefault((site.shared_rule, _own_index(rule, index)), []).append(own)
    for (place, index), parts in blocks.items():
        rules[place][index] = nearest.with_any_rule(np.concatenate(parts, -1)).rule
    return rules


def _rule_at(rules: Mapping[Place, np.ndarray], site: Site, index: Index) -> np.ndarray | None:
    if site.shared_rule is None:
        return None
    return rules[site.shared_rule][_own_index(rules[site.shared_rule], index)]


def _own_index(rule: np.ndarray, index: Index) -> Index:
    """A shared rule may be stacked with its layers, or stand outside their stack."""
    return index[len(index) - (rule.ndim - 3) :]


def _hypercomplex_places(survey: Survey) -> set[Place]:
    places = {site.shared_rule for site in survey.sites.values() if site.shared_rule}
    for place in survey.sites:
        places |= {(*place, name) for name in params_at(survey.variables, place)}
    return places


def _shapes(variables: Flat) -> dict[str, tuple[int, ...]]:
    return {name_of(place): jnp.shape(array) for place, array in variables.items()}
