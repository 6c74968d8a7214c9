"""``hyperjax compare``."""

import argparse
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hyperjax.cli import runs, sizes
from hyperjax.cli.tables import format_markdown, format_table
from hyperjax.data import user_path
from hyperjax.errors import UserError
from hyperjax.files import write_files, write_json
from hyperjax.results import comparison, grid, timing
from hyperjax.training.config import parse_value

log = logging.getLogger("hyperjax")
_DEFAULT_SEEDS = 3
_PLOT_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--config.KEY=VALUE changes a key for every run. The same command resumes."
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--config", help="a config file, or a packaged one's name")
    what.add_argument("--show", nargs="+", metavar="FILE", help="print result files; train nothing")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="try each value of a key; give it again for every combination with another key",
    )
    parser.add_argument(
        "--seeds", type=int, metavar="N", help=f"how many seeds; by default {_DEFAULT_SEEDS}"
    )
    parser.add_argument("--workdir", help="where the runs are kept; by default runs/compare_CONFIG")
    parser.add_argument(
        "--output", metavar="FILE", help="by default WORKDIR/comparison.json, or timing.json"
    )
    timed = parser.add_mutually_exclusive_group()
    timed.add_argument("--time", action="store_true", help="also time each variant's inference")
    timed.add_argument(
        "--time-only",
        nargs="?",
        const="both",
        choices=("both", "inference"),
        help="train nothing: time a training step and inference, or only inference",
    )
    sizes.add_arguments(parser)
    parser.add_argument(
        "--columns",
        type=_extra_columns,
        default=(),
        metavar="best,training",
        help="add the best seed's test accuracy, the training accuracy, or both",
    )
    parser.add_argument(
        "--plot",
        type=_plot_path,
        metavar="FILE",
        help=f"draw accuracy against parameters and time, as {', '.join(_PLOT_SUFFIXES)}",
    )
    parser.add_argument(
        "--validation-only", action="store_true", help="neither show nor write a test figure"
    )
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.time_only and (arguments.image or arguments.classes):
        raise UserError("--image and --classes are for --time-only. A run has its data's sizes.")
    if arguments.show:
        _show(arguments)
    elif arguments.time_only:
        _time(arguments)
    else:
        _compare(arguments)


def _show(arguments: argparse.Namespace) -> None:
    for_running = ("vary", "overrides", "workdir", "output", "time", "time_only")
    if any(getattr(arguments, flag) for flag in for_running) or arguments.seeds is not None:
        raise UserError(
            "--show trains nothing. It takes only --validation-only, --columns, --markdown and "
            "--plot."
        )
    _present([comparison.read(user_path(path)) for path in arguments.show], arguments)


def _time(arguments: argparse.Namespace) -> None:
    if arguments.seeds is not None or arguments.validation_only or arguments.columns:
        raise UserError(
            "--time-only trains nothing: drop --seeds, --validation-only and --columns."
        )
    config, fixed = arguments.config, arguments.overrides
    output = runs.output_file(arguments.output or _workdir(arguments) / "timing.json")
    sizes_of = functools.cache(functools.partial(sizes.of_data, arguments))
    subjects = []
    for overrides, variant in grid.combinations(config, fixed, _parse_axes(arguments.vary)):
        subject = timing.Subject(variant, *sizes.chosen(arguments, *sizes_of(variant.data)))
        subject.check()
        subjects.append((overrides, subject))
    output.parent.mkdir(parents=True, exist_ok=True)
    figures = comparison.time_untrained(config, fixed, subjects, arguments.time_only == "both")
    _finish(figures, output, arguments)


def _compare(arguments: argparse.Namespace) -> None:
    config, fixed = arguments.config, arguments.overrides
    workdir = _workdir(arguments)
    output = runs.output_file(arguments.output or workdir / "comparison.json")
    seeds = _DEFAULT_SEEDS if arguments.seeds is None else arguments.seeds
    variants = grid.plan(config, fixed, _parse_axes(arguments.vary), seeds, workdir)
    grid.check_data(variants, needs_validation=arguments.validation_only)
    output.parent.mkdir(parents=True, exist_ok=True)

    failed = grid.train_all(variants)
    _finish(comparison.collect(config, fixed, variants, arguments.time), output, arguments)
    if failed:
        raise UserError(
            f"{len(failed)} of {seeds * len(variants)} runs failed, for the reasons above, and are "
            f"not in the table. The first is {failed[0].folder.path}."
        )


def _workdir(arguments: argparse.Namespace) -> Path:
    return user_path(arguments.workdir or f"runs/compare_{Path(arguments.config).stem}")


def _extra_columns(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= comparison.EXTRAS.keys():
        raise argparse.ArgumentTypeError(f"give best, training or best,training, not {text!r}")
    return names


def _plot_path(text: str) -> Path:
    try:
        path = user_path(text)
    except UserError as error:  # argparse would drop its words.
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
    if path.suffix.lower() not in _PLOT_SUFFIXES or path.is_dir():
        endings = " or ".join(_PLOT_SUFFIXES)
        raise argparse.ArgumentTypeError(f"give a file that ends in {endings}, not {text!r}")
    return path


def _parse_axes(flags: Sequence[str]) -> dict[str, list[Any]]:
    axes = {}
    for flag in flags:
        key, _, values = flag.partition("=")
        if not values:
            raise UserError(f"--vary takes KEY=A,B, as in model.name=qcn,qcn_plus; got {flag!r}.")
        if key in axes:
            raise UserError(f"--vary {key} is given twice. Give all its values at once.")
        axes[key] = [parse_value(key, text.strip()) for text in _split_values(values)]
    return axes


def _split_values(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return values


def _finish(figures: comparison.Comparison, output: Path, arguments: argparse.Namespace) -> None:
    write_json(output, comparison.without_test(figures) if arguments.validation_only else figures)
    _present([figures], arguments)
    log.info("Wrote %s.", output)


def _present(comparisons: list[comparison.Comparison], arguments: argparse.Namespace) -> None:
    if arguments.validation_only:
        comparisons = [comparison.without_test(figures) for figures in comparisons]
    layout = format_markdown if arguments.markdown else format_table
    print(layout(*comparison.table(comparisons, arguments.columns)))
    if path := arguments.plot:
        from hyperjax.results import plot  # Matplotlib takes a while to load.

        path.parent.mkdir(parents=True, exist_ok=True)
        write_files({path: plot.as_bytes(comparisons, path.suffix[1:].lower())})
        log.info("Wrote %s.", path)
