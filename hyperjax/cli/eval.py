"""``hyperjax eval``."""

import argparse
import json
import logging
from typing import Any

from hyperjax.cli import runs
from hyperjax.cli.tables import format_table
from hyperjax.training.trained import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_arguments(parser)
    runs.accept_data_keys(parser)
    parser.add_argument("--data", metavar="SOURCE", help="by default, the run's own test split")
    parser.add_argument(
        "--include-seen",
        action="store_true",
        help="also score the images that the model has trained or validated on",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    trained = load(arguments.workdir, model=arguments.model)
    scored = trained.evaluate(
        arguments.data, include_seen=arguments.include_seen, overrides=arguments.overrides
    )
    summary: dict[str, Any] = scored.summary() | {"step": trained.step}
    if caution := scored.caution():
        logging.getLogger("hyperjax").warning("%s", caution)
    if arguments.json:
        print(json.dumps(summary))
        return
    rows = [
        [name, f"{found['examples']:,}", f"{found['accuracy']:.2%}" if found["examples"] else "-"]
        for name, found in summary["classes"].items()
    ]
    print(format_table(["Class", "Images", "Accuracy"], rows))
    top5 = ", top-5 {top5_accuracy:.2%}" if len(trained.class_names) > 5 else ""
    line = "Accuracy {accuracy:.2%}, balanced {balanced_accuracy:.2%}" + top5
    line += ", loss {loss:.4f}, on {examples:,} images ({data})."
    print("\n" + line.format(**summary))
    runs.print_whole_split(summary)
