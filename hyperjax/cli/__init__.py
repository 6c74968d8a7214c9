"""The ``hyperjax`` command. ``train.py`` and ``eval.py`` are two of its subcommands."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

import hyperjax
from hyperjax.cli import process
from hyperjax.errors import UserError, remedy_if_exhausted
from hyperjax.native import library

# Each is a module here with `add_arguments(parser)` and `run(arguments)`.
_COMMANDS = {
    "train": "Train a model, or resume its training.",
    "eval": "Score a trained model.",
    "predict": "Predict the classes, values, masks or images for files or folders.",
    "export": "Write a trained model as ONNX, safetensors or a jax.export artefact.",
    "compress": "Make a smaller hypercomplex copy of a trained model, and fine-tune it.",
    "compare": "Train a grid of configs over several seeds or folds, and print their figures.",
    "report": "Write an HTML page about one run or several.",
    "summary": "Print a model's layers, parameters and multiply-adds.",
    "list": "Print the models, the packaged configs, and every key with its meaning.",
}
_KILLED_BY_SIGPIPE = 141
_TO_SAVE_MEMORY = (
    "Free some, or use a larger machine. JAX_PLATFORMS=cpu uses the machine's and not a GPU's."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See '{self.prog} --help'.\n")


def _version() -> str:
    try:
        kernels = library.in_use()
    except UserError as error:
        sys.exit(f"Error: {error}")
    detail = f"native kernels: {kernels}" if kernels else library.why_absent()
    return f"hyperjax {hyperjax.__version__} (JAX {jax.__version__}; {detail})"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    process.escape_unencodable()
    argv = sys.argv[1:] if argv is None else argv
    listing = "\n".join(f"  {name:<9}{purpose}" for name, purpose in _COMMANDS.items())
    top = _Parser("hyperjax", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    top.add_argument("command", choices=_COMMANDS)
    top.add_argument("--version", action="version", version=_version())
    name = top.parse_args(argv[:1]).command

    command = importlib.import_module(f"hyperjax.cli.{name}")
    parser = _Parser(f"hyperjax {name}", description=_COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    try:
        with process.messages_on_stderr(), remedy_if_exhausted(_TO_SAVE_MEMORY):
            command.run(_parse(parser, argv[1:]))
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as head, has all that it wants.
        return _KILLED_BY_SIGPIPE
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """A command that has ``--config`` also gets ``overrides``, from ``--config.KEY=VALUE``."""
    arguments, rest = parser.parse_known_args(argv)
    arguments.overrides = {}
    while rest:
        flag, has_value, text = rest.pop(0).partition("=")
        if not (flag.startswith("--config.") and hasattr(arguments, "config")):
            parser.error(f"unknown argument {flag}")
        if not has_value:
            text = rest.pop(0) if rest and not rest[0].startswith("--") else "True"
        from hyperjax.training.config import parse_value

        key = flag.removeprefix("--config.")
        arguments.overrides[key] = parse_value(key, text)
    return arguments


def program(*command: str) -> NoReturn:
    """`main` as a whole process, which may therefore change process-wide settings."""
    argv = [*command, *sys.argv[1:]]
    if argv[:1] not in (["train"], ["compare"]):
        process.disable_preallocation()  # A run may be training on the same GPU.
    process.keep_freed_memory()
    process.cache_compilations()
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises.
    try:
        sys.exit(main(argv))
    finally:
        process.drop_unwanted_output()
