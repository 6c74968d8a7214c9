"""What a run tells its user before it trains, and what it advises if it has learnt nothing."""

import logging
from pathlib import Path

import jax
import numpy as np

from hyperjax import data
from hyperjax.native import library
from hyperjax.training.held_out import Selection
from hyperjax.training.settings import Settings

log = logging.getLogger("hyperjax")
_AUGMENTATIONS = {
    "flip": "horizontal flips",
    "rotation": "rotations",
    "pad_crop": "shifts",
    "squeeze": "squeezing",
    "erase": "erasing",
    "resized_crop": "random resized crops",
}
_MIXING = {"mixup": "mixup", "cutmix": "CutMix"}


def announce(settings: Settings, dataset: data.Dataset, workdir: Path) -> None:
    log.info(
        "Training %s on %s images of %s in %d classes, with %d × %s, in %s.",
        *(settings["model"]["name"], f"{len(dataset.train):,}"),
        *("×".join(map(str, dataset.preprocessing.shape)), len(dataset.class_names)),
        *(jax.device_count(), jax.devices()[0].device_kind, workdir),
    )
    used = [f"{name} ({key}={value})" for key, (name, value) in _augmentations(settings).items()]
    log.info("Augmentation: %s.", ", ".join(used) or "none")
    if jax.devices()[0].platform == "cpu" and not library.in_use():
        log.info("Taking the slower JAX paths, because %s.", library.why_absent())


def tell_of_seen(role: str, selection: Selection, class_names: tuple[str, ...]) -> None:
    """Says how much of a held-out split is left to score."""
    seen, labels = selection.seen, selection.split.labels
    lost = [class_names[label] for label in np.setdiff1d(labels, labels[~seen])]
    if seen.all():
        log.warning(
            "Every %s image is used in training, by this run or an earlier one of its model, so "
            "there will be no %s accuracy. Add new images.",
            *(role, role),
        )
    elif seen.any():
        log.log(
            logging.WARNING if lost else logging.INFO,
            "%s of the %s %s images are used in training, and are left out of that score.%s",
            *(f"{seen.sum():,}", f"{len(seen):,}", role),
            f" That leaves none of {', '.join(map(repr, lost[:4]))}." if lost else "",
        )


def advice(settings: Settings) -> str:
    """For a model that does no better than chance."""
    weigh = " or, if classes are rare, set class_weights=balanced"
    weigh = "" if settings["class_weights"] else weigh
    used = {key: name for key, (name, _) in _augmentations(settings).items() if key not in _MIXING}
    if not used:
        return f"Train for longer{weigh}."
    flags = " ".join(f"--config.{key}=0" for key in used)
    return (
        f"This run used {' and '.join(used.values())}. If that can turn one class into another, as "
        f"a flip turns b into d, set {flags}. Otherwise train for longer{weigh}."
    )


def _augmentations(settings: Settings) -> dict[str, tuple[str, float]]:
    """The name and the amount of each that is on, by its key."""
    found = {f"data.{key}": (name, settings["data"][key]) for key, name in _AUGMENTATIONS.items()}
    found |= {key: (name, settings[key]) for key, name in _MIXING.items()}
    return {key: (name, value) for key, (name, value) in found.items() if value}
