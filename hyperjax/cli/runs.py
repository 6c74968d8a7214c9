"""What the commands that open a run share: flags, the output file, and a line of figures."""

import argparse
from pathlib import Path
from typing import Any

from hyperjax.data import DESCRIBING_KEYS, user_path
from hyperjax.errors import UserError

MODEL_HELP = "for a run of a custom model, that model again, as net.py:Net"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workdir", required=True, help="the work folder of a run, or its .safetensors export"
    )
    parser.add_argument("--model", metavar="FILE:CLASS", help=MODEL_HELP)


def accept_data_keys(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(config=None)
    parser.epilog = (
        "Where the data is stored otherwise than the run's own, say how with "
        f"--config.data.KEY=VALUE. The keys are {', '.join(DESCRIBING_KEYS)}."
    )


def output_file(given: str | Path) -> Path:
    output = user_path(given)
    if output.is_dir():
        raise UserError(f"--output must name a file, and {output} is a folder.")
    return output


def print_whole_split(summary: dict[str, Any]) -> None:
    if whole := summary.get("whole_split"):
        print(
            f"With the images that were used in training: {whole['accuracy']:.2%} on all "
            f"{whole['examples']:,}. Use that figure only beside a published one."
        )
