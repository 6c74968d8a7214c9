"""The package keeps to the map in the manual."""

import ast
import re
from pathlib import Path

import hyperjax.training

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "hyperjax"
UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def upward_imports(folder, prefix, order):
    """``order`` has the lowest first."""
    parts = {path.stem for path in folder.iterdir() if not path.name.startswith(("_", ".", "py."))}
    assert parts == set(order)
    for path in folder.rglob("*.py"):
        owner = Path(path.relative_to(folder).parts[0]).stem
        for name in imported(ast.walk(ast.parse(path.read_bytes()))):
            target = name.removeprefix(prefix).partition(".")[0] if name.startswith(prefix) else ""
            if {owner, target} <= parts and order.index(target) > order.index(owner):
                yield path.name, name


def test_imports_point_down_the_map():
    text = (ROOT / "docs" / "contributing.md").read_text("utf-8").partition("## The map")[2]
    order = re.findall(r"`(\w+)", "".join(re.findall(r"(?m)^\| (`.*?) \|", text)))
    assert list(upward_imports(PACKAGE, "hyperjax.", order[::-1])) == []


def test_the_trainer_imports_in_the_order_that_it_states():
    order = re.findall(r"\w+", hyperjax.training.__doc__.rpartition(":")[2])
    assert list(upward_imports(PACKAGE / "training", "hyperjax.training.", order)) == []


def test_no_module_needs_unix_to_be_imported():
    for path in PACKAGE.rglob("*.py"):
        names = imported(ast.parse(path.read_bytes()).body)
        assert not {name.partition(".")[0] for name in names} & UNIX_ONLY, path
