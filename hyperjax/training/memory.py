"""Refuses a model that cannot fit in memory, before any of it is made."""

from typing import Any

import jax

from hyperjax.data import host_memory
from hyperjax.errors import UserError
from hyperjax.training.optimisation import OwnOptax, make_optimiser
from hyperjax.training.settings import Settings
from hyperjax.weights.freezing import trainable


def require_room(settings: Settings, variables: Any, shape: tuple[int, ...], own: OwnOptax) -> None:
    """Counts only what grows with the parameters, so no run that would fit is refused.

    ``variables`` need only have shapes. ``shape`` is that of an image.
    """
    params = variables["params"]
    learning = trainable(params, settings["freeze"])
    optimiser = jax.eval_shape(make_optimiser(settings, 1, own).init, learning)
    state = _bytes([variables, optimiser, params if settings["ema"] else {}])
    on_device = state + _bytes(learning)  # With the gradients.
    on_host = 2 * state  # A checkpoint, and the copy that is written or read back.
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        on_host += jax.local_device_count() * on_device
    limits = {
        device.device_kind: (on_device, (device.memory_stats() or {}).get("bytes_limit")),
        "this machine": (on_host, host_memory()),
    }
    for place, (needed, limit) in limits.items():
        if limit and needed > limit:
            count = sum(leaf.size for leaf in jax.tree.leaves(params))
            raise UserError(
                f"{settings['model']['name']} has {count:,} parameters for images of "
                f"{'×'.join(map(str, shape))}. Training it needs at least {needed / 2**30:,.1f} "
                f"GiB of memory, and {place} has {limit / 2**30:,.1f}.\n"
                "A capsule network grows with the image: try --config.data.image_size=32. "
                "Or lower --config.model.width."
            )


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
