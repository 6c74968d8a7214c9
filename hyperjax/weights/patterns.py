"""Shell patterns on the paths of parameters, such as ``stage1_block0/layer0/conv/kernel``."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from hyperjax.errors import UserError

ParamPath = tuple[str, ...]


def matches(path: ParamPath, patterns: Sequence[str]) -> bool:
    """A pattern that matches a module matches all that is in it."""
    names = ["/".join(path[: end + 1]) for end in range(len(path))]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def require_matches(key: str, patterns: Sequence[str], params: Any) -> None:
    paths = list(flatten_dict(params))
    for pattern in patterns:
        if any(matches(path, [pattern]) for path in paths):
            continue
        advice = f"Paths begin with {', '.join(dict.fromkeys(path[0] for path in paths))}."
        if any(matches(path, [f"*/{pattern}"]) for path in paths):
            advice = f"Did you mean {'*/' + pattern!r}?"
        raise UserError(f"--config.{key}: {pattern!r} matches no parameter.\n{advice}")


def named_leaves(tree: Any) -> dict[ParamPath, Any]:
    """The leaves of any pytree, in its order, by the keys, fields and indices above them."""
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
