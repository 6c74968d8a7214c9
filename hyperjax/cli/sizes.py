"""``--image`` and ``--classes``: the sizes at which a command builds a model without training."""

import argparse
import re

from hyperjax import data
from hyperjax.data import MAX_SIDE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", type=_image, metavar="HxWxC", help="in place of the data's")
    parser.add_argument("--classes", type=_count, metavar="N", help="by default the data's, or 10")


def _image(text: str) -> data.Preprocessing:
    sizes = re.split("[x×,]", text)
    if len(sizes) != 3 or not all(size.isdecimal() and 0 < int(size) <= MAX_SIDE for size in sizes):
        raise argparse.ArgumentTypeError(
            f"give height, width and channels from 1 to {MAX_SIDE}, as in 28x28x1, not {text!r}"
        )
    height, width, channels = map(int, sizes)
    return data.Preprocessing(height, width, channels)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number, 1 or more, not {text!r}")
    return int(text)
