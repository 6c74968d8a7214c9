"""``hyperjax report``."""

import argparse
from pathlib import Path

from hyperjax.cli.runs import MODEL_HELP, accept_data_keys, output_file
from hyperjax.errors import UserError
from hyperjax.files import write_files
from hyperjax.results.report import Scoring, find_runs, render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    accept_data_keys(parser)
    parser.add_argument(
        "--workdir",
        required=True,
        nargs="+",
        action="extend",
        help="the work folders of runs, or the folder of a comparison",
    )
    parser.add_argument(
        "--output", metavar="FILE", help="by default report.html, in WORKDIR if there is only one"
    )
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="FILE:CLASS",
        help=f"{MODEL_HELP}; one for each class",
    )
    images = parser.add_mutually_exclusive_group()
    images.add_argument(
        "--data",
        metavar="SOURCE",
        help="by default a finished run's test split, and an unfinished run's validation split",
    )
    images.add_argument("--validation-only", action="store_true", help="show no test figure")
    parser.add_argument("--include-seen", action="store_true", help="as for eval")


def run(arguments: argparse.Namespace) -> None:
    if arguments.overrides and not arguments.data:
        raise UserError(f"{min(arguments.overrides)} describes other data. Name that with --data.")
    folders = find_runs(arguments.workdir)
    home = arguments.workdir[0] if len(arguments.workdir) == 1 else ""
    output = output_file(arguments.output or Path(home, "report.html"))
    output.parent.mkdir(parents=True, exist_ok=True)
    scoring = Scoring(
        arguments.data, arguments.validation_only, arguments.include_seen, arguments.overrides
    )
    page = render(folders, scoring, arguments.model)
    write_files({output: page.encode(errors="backslashreplace")})  # A file's name may be any bytes.
    print(f"Wrote {output}.")
