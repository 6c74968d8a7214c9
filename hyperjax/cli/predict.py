"""``hyperjax predict``."""

import argparse
import json
import logging
from collections.abc import Callable, Iterator

import numpy as np

from hyperjax import data
from hyperjax.cli import runs
from hyperjax.cli.tables import format_table
from hyperjax.data import Input, find_inputs
from hyperjax.errors import UserError
from hyperjax.training.trained import Overrides, TrainedModel, data_options, load

log = logging.getLogger("hyperjax")
_FILES_AT_A_TIME = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="images, .npy or .npz files, or folders"
    )
    runs.add_arguments(parser)
    runs.accept_data_keys(parser)
    parser.add_argument("--top", type=int, default=1, metavar="K", help="show the best K classes")
    parser.add_argument("--json", action="store_true", help="print a JSON object a line")


def run(arguments: argparse.Namespace) -> None:
    if arguments.top < 1:
        raise UserError(f"--top must be 1 or more; got {arguments.top}.")
    trained, faults, rows, scored = load(arguments.workdir, model=arguments.model), [], [], 0

    def report(fault: UserError) -> None:
        log.error("%s", fault)
        faults.append(fault)

    inputs, options = [], data_options(trained, arguments.overrides)
    for path in arguments.paths:
        try:
            inputs += find_inputs(path, trained.preprocessing, options)
        except UserError as fault:
            report(fault)
    for file, scores in _scores(trained, inputs, arguments.overrides, report):
        scored += 1
        best = np.argsort(-scores, kind="stable")[: arguments.top]
        top = [{"class": trained.class_names[i], "score": float(scores[i])} for i in best]
        if arguments.json:
            print(json.dumps({"file": file, **top[0], "top": top}), flush=True)
        else:
            rows += [[file, str(guess["class"]), f"{guess['score']:.3f}"] for guess in top]
    if rows:
        print(format_table(["File", "Class", "Score"], rows, text_columns=2))
    if faults:
        raise UserError(f"Scored {scored:,}, and could not read {len(faults):,}. {faults[0]}")


def _scores(
    trained: TrainedModel,
    inputs: list[Input],
    overrides: Overrides,
    report: Callable[[UserError], None],
) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each readable input, with its scores."""

    def is_readable(given: Input) -> bool:
        try:
            data.read_images(
                [given.example], trained.preprocessing, data_options(trained, overrides)
            )
        except UserError as fault:
            report(fault)
            return False
        return True

    for start in range(0, len(inputs), _FILES_AT_A_TIME):
        some = inputs[start : start + _FILES_AT_A_TIME]
        try:
            scores = trained.scores([given.example for given in some], overrides=overrides)
        except UserError:
            some = list(filter(is_readable, some))
            scores = trained.scores([given.example for given in some], overrides=overrides)
        yield from zip((given.name for given in some), scores, strict=True)
