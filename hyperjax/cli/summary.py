"""``hyperjax summary``."""

import argparse
import json
from typing import Any

from hyperjax.cli import sizes
from hyperjax.cli.tables import format_table
from hyperjax.errors import UserError
from hyperjax.layers.spec import Shape
from hyperjax.results.summary import layers
from hyperjax.training.config import Config, resolve
from hyperjax.training.validate import variable_shapes
from hyperjax.training.workdir import WorkFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Change the model with --config.model.KEY=VALUE, as in --config.model.width=32."
    parser.add_argument(
        "--model", metavar="NAME", help="such as qphm18, or a custom one as net.py:Net"
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--config", help="a config, whose data is opened unless --image is given")
    what.add_argument("--workdir", help="the work folder of a run")
    sizes.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    if arguments.model is arguments.config is arguments.workdir is None:
        raise UserError("Give --model, --config or --workdir.")
    config, image, classes = _subject(arguments)
    model = config.build_model(classes)
    variable_shapes(model, image)
    rows = layers(model, image)
    totals: dict[str, Any] = {
        "model": config.model.name,
        "image": image,
        "classes": classes,
        "parameters": sum(row.parameters for row in rows),
        "multiply_adds": sum(row.multiply_adds for row in rows if not row.is_decoder),
        "decoder_multiply_adds": sum(row.multiply_adds for row in rows if row.is_decoder),
    }
    if arguments.json:
        print(json.dumps(totals | {"layers": [row._asdict() for row in rows]}))
        return
    cells = [
        [row.name, row.kind, _sizes(row.output), f"{row.parameters:,}", f"{row.multiply_adds:,}"]
        for row in rows
    ]
    print(format_table(["Layer", "Kind", "Output", "Parameters", "Multiply-adds"], cells, 2))
    kind = "series" if len(image) == 2 else "images"
    print(f"\n{totals['model']} on {_sizes(image)} {kind} in {classes:,} classes")
    print(f"Parameters: {totals['parameters']:,}")
    print(f"Multiply-adds to classify an image: {_amount(totals['multiply_adds'])}")
    if totals["decoder_multiply_adds"]:
        print(f"More to reconstruct it: {_amount(totals['decoder_multiply_adds'])}")


def _subject(arguments: argparse.Namespace) -> tuple[Config, Shape, int]:
    """The config, with the image shape and the class count that go with them."""
    if arguments.workdir is not None:
        run = WorkFolder(arguments.workdir).read_run().with_model(arguments.model)
        config = resolve(run.config.to_dict(), arguments.overrides, arguments.model)
        own = run.preprocessing, len(run.class_names)
    elif arguments.config is None:
        config = resolve({"model.name": arguments.model}, arguments.overrides)
        own = sizes.DEFAULT
    else:
        config = resolve(arguments.config, arguments.overrides, arguments.model)
        own = sizes.of_data(arguments, config.data)
    preprocessing, classes = sizes.chosen(arguments, *own)
    return config, preprocessing.shape, classes


def _sizes(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _amount(count: int) -> str:
    rounded = f"{count / 1e9:.3f} G" if count >= 1e8 else f"{count / 1e6:.3f} M"
    return f"{count:,} ({rounded})"
