"""``hyperjax compress``."""

import argparse
from typing import Any

from hyperjax import models
from hyperjax.cli import runs
from hyperjax.data import user_path
from hyperjax.errors import UserError
from hyperjax.models import custom
from hyperjax.training.config import resolve
from hyperjax.training.run import train
from hyperjax.training.trained import TrainedModel, load
from hyperjax.training.validate import parameter_count, variable_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It trains with the run's own config, and --config.KEY=VALUE changes any key."
    parser.set_defaults(config=None)
    runs.add_arguments(parser)
    parser.add_argument("--n", type=int, default=4, help="kernels shrink n times; by default 4")
    parser.add_argument("--output", help="the copy's work folder; by default WORKDIR_phmN")


def run(arguments: argparse.Namespace) -> None:
    if arguments.n < 2:
        raise UserError(f"--n must be 2 or more; got {arguments.n}.")
    workdir = user_path(arguments.workdir).resolve()
    output = user_path(arguments.output or f"{workdir}_phm{arguments.n}")
    real = load(workdir, model=arguments.model)
    # Only the user may name code to run, and a stored config could.
    named = arguments.model if custom.is_custom(arguments.model) else ""
    keys = {"init_from": workdir, "teacher": "", "teacher_model": "", "freeze": ()}
    keys |= _phm_keys(real, arguments.n) | ({"model.name": named} if named else {})
    keys |= arguments.overrides
    _require_smaller(real, keys)
    copy = train(real.config, workdir=output, overrides=keys)
    for title, model, path in (("Original", real, workdir), ("Copy", copy, output)):
        tested = (model.result or {}).get("accuracy")
        accuracy = "" if tested is None else f", test accuracy {tested:.2%}"
        print(f"{title}: {parameter_count(model.variables):,} parameters{accuracy}, in {path}")


def _phm_keys(real: TrainedModel, n: int) -> dict[str, Any]:
    """The keys that make the PHM copy."""
    model = real.model
    if custom.is_custom(real.config["model"]["name"]):
        return {"phm": n}
    if isinstance(model, models.CapsuleNet):
        raise UserError("A capsule network has no PHM copy. Lower --config.model.width instead.")
    if not isinstance(model, models.ResNet):
        return {"phm": n}
    if model.n > 1:
        raise UserError("This ResNet is hypercomplex already. Give the work folder of a real one.")
    if any(width % n for width in model.widths or [model.width]):
        raise UserError(f"--n must divide the ResNet's width, {model.widths or model.width}.")
    return {"model.conv": "phm", "model.n": n}


def _require_smaller(real: TrainedModel, keys: dict[str, Any]) -> None:
    model = resolve(real.config, keys).build_model(len(real.class_names))
    shapes = variable_shapes(model, real.preprocessing.shape)
    if parameter_count(shapes) >= parameter_count(real.variables):
        raise UserError(
            "The copy would be no smaller. Only Flax's dense layers and convolutions shrink, and "
            "only where --n divides their input and output features."
        )
