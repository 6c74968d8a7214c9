"""``init_from``: the weights that a run starts from, and the preprocessing that they expect."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.data import Preprocessing
from hyperjax.errors import UserError
from hyperjax.models.own import ModelClass
from hyperjax.training import origins
from hyperjax.training.building import Shape, create_model, require_model_fits
from hyperjax.training.settings import Settings
from hyperjax.weights import starting
from hyperjax.weights.patterns import Place

log = logging.getLogger("hyperjax")
_MOST_NAMES = 12


def inherited_options(settings: Settings) -> dict[str, Any]:
    """The ``data.`` keys that the settings leave open, as the weights of ``init_from`` had them."""
    name, given = settings["init_from"], settings["data"]
    if not name or (then := origins.find(name).preprocessing) is None:
        return {}
    options: dict[str, Any] = {"dtype": then.dtype} if then.dtype == "float32" else {}
    if then.is_series and not given["layout"]:
        options["layout"] = then.layout
    is_series = "T" in options.get("layout", given["layout"])
    if (options.get("dtype", given["dtype"]), is_series) != (then.dtype, then.is_series):
        return options  # The sizes and statistics are those of another kind of data.
    if not (given["image_size"] or given["canvas"] or then.is_series):
        options["image_size"] = then.content_size or then.shape[:-1]
        options["canvas"] = then.height if then.content_size else 0
    if given["crop_fraction"] == 1:
        options["crop_fraction"] = then.crop_fraction
    if not given["interpolation"] and then.interpolation != Preprocessing.interpolation:
        options["interpolation"] = then.interpolation
    if (
        not given["channels"]
        and then.channels in (1, 3)
        and then.dtype == "uint8"
        and not is_series
    ):
        options["channels"] = then.channels
    if given["channels"] in (0, then.channels):
        options |= {"normalise": True, "statistics_of": ""}
        for key in ("mean", "std"):
            # A packaged config's statistics are those of its own data, and not the user's choice.
            is_chosen = not given["statistics_of"] or key in given["fixed_statistics"]
            options[key] = given[key] if given[key] and is_chosen else getattr(then, key)
    return options


def starting_weights(
    settings: Settings, kind: ModelClass | None, shape: Shape, class_names: Sequence[str]
) -> dict[str, Any]:
    """The part of the model's variables that ``init_from`` gives. The log says which that is."""
    if not settings["init_from"]:
        return {}
    origin = origins.find(settings["init_from"])
    model = create_model(settings, len(class_names), kind)
    if origin.zero_first and settings["model"].get("zero_first") is None:  # No shape shows it.
        raise UserError(f"The weights of {origin.name} need --config.model.zero_first=True.")

    def shapes(num_classes: int) -> dict[Place, Any]:
        return flatten_dict(require_model_fits(create_model(settings, num_classes, kind), shape))

    wanted = shapes(len(class_names))
    head: set[Place] = set()
    with contextlib.suppress(UserError):  # A user's model may take no other number.
        others = shapes(2 * len(class_names) + 20)
        head = {p[1:-1] for p, x in wanted.items() if p not in others or others[p].shape != x.shape}

    stored, is_new = origin.variables(model), origin.class_names not in (None, tuple(class_names))
    if is_new and sorted(origin.class_names or ()) == sorted(class_names):
        order = [list(origin.class_names or ()).index(name) for name in class_names]
        if reordered := _reordered_head(stored, head, order):
            stored, is_new = stored | reordered, False
    stored = starting.fit_real_layers(model, shape, stored, head if is_new else set())
    misfits = [p for p, x in wanted.items() if p in stored and stored[p].shape != x.shape]
    replaced = head if is_new or any(place[1:-1] in head for place in misfits) else set()
    if wrong := [place for place in misfits if place[1:-1] not in replaced]:
        raise UserError(
            f"{'/'.join(wrong[0])} is {stored[wrong[0]].shape} in {origin.name}, and this model "
            f"needs {wanted[wrong[0]].shape}.\n"
            "Give the --config.model keys of the model that it is from."
        )
    shared = [place for place in wanted if place in stored and place[1:-1] not in replaced]
    loaded = {place: stored[place].astype(wanted[place].dtype) for place in shared}
    adapted = [p[:-2] for p in stored.keys() - wanted.keys() if p[-2:-1] == ("adapter",)]
    if any((*layer, "kernel") in loaded for layer in adapted):
        raise UserError(
            f"{origin.name} has the updates of adapters, which this model would leave out.\n"
            "Call hj.nnx.add_adapters in it too."
        )
    if not any(place[0] == "params" for place in loaded):
        raise UserError(
            f"{origin.name} has none of this model's parameters, such as {'/'.join(max(wanted))}.\n"
            "Give the --config.model keys of the model that it is from."
        )

    def others_of(places: Collection[Place]) -> set[Place]:
        return {p[1:] for p in places if p not in loaded and p[1:-1] not in replaced}

    count, total = (sum(x.size for p, x in t.items() if p[0] == "params") for t in (loaded, wanted))
    log.info(f"Loaded {count:,} of the model's {total:,} parameters from %s.", origin.name)
    _tell("Replaced, to suit the classes", replaced)
    _tell("Left as initialised, since it lacks them", others_of(wanted))
    _tell("Left out, since this model lacks them", others_of(stored))
    return unflatten_dict(loaded)


def _reordered_head(
    stored: dict[Place, Any], head: Collection[Place], order: list[int]
) -> dict[Place, Any]:
    """A plain dense head with its outputs in that ``order``. Empty for any other head."""
    arrays = {place: array for place, array in stored.items() if place[1:-1] in head}
    dense = {("kernel", 2, len(order)), ("bias", 1, len(order))}
    found = {(place[-1], array.ndim, *array.shape[-1:]) for place, array in arrays.items()}
    is_dense = len(head) == 1 and found <= dense
    return {place: array[..., order] for place, array in arrays.items()} if is_dense else {}


def _tell(what: str, places: Collection[Place]) -> None:
    names = sorted("/".join(place) or "the model's own" for place in places)
    if len(names) > _MOST_NAMES:
        names = sorted({f"{place[0]}/…" for place in places if place})
    if names:
        log.info("%s: %s.", what, ", ".join(names))
