"""``hyperjax report``."""

import argparse
from pathlib import Path

from hyperjax.cli.runs import MODEL_HELP
from hyperjax.data import user_path
from hyperjax.errors import UserError
from hyperjax.results.report import Scoring, find_runs, render
from hyperjax.training.files import write_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    folders = find_runs(arguments.workdir)
    home = arguments.workdir[0] if len(arguments.workdir) == 1 else ""
    output = user_path(arguments.output or Path(home, "report.html"))
    if output.is_dir():
        raise UserError(f"--output must name a file, and {output} is a folder.")
    output.parent.mkdir(parents=True, exist_ok=True)
    scoring = Scoring(arguments.data, arguments.validation_only, arguments.include_seen)
    page = render(folders, scoring, arguments.model)
    write_files({output: page.encode(errors="backslashreplace")})  # A file's name may be any bytes.
    print(f"Wrote {output}.")
