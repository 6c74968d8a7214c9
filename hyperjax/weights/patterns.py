"""Shell patterns on the paths of parameters, such as ``stage1_block0/layer0/conv/kernel``."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from hyperjax.errors import UserError

Place = tuple[str, ...]


def matches(place: Place, patterns: Sequence[str]) -> bool:
    """A pattern that matches a module matches all that is in it."""
    paths = ["/".join(place[: end + 1]) for end in range(len(place))]
    return any(fnmatch.fnmatchcase(path, pattern) for path in paths for pattern in patterns)


def require_matches(key: str, patterns: Sequence[str], params: Any) -> None:
    places = list(flatten_dict(params))
    for pattern in patterns:
        if any(matches(place, [pattern]) for place in places):
            continue
        advice = f"Paths begin with {', '.join(dict.fromkeys(place[0] for place in places))}."
        if any(matches(place, [f"*/{pattern}"]) for place in places):
            advice = f"Did you mean {'*/' + pattern!r}?"
        raise UserError(f"--config.{key}: {pattern!r} matches no parameter.\n{advice}")


def named_leaves(tree: Any) -> dict[Place, Any]:
    """The leaves of any pytree, in its order, by the keys, fields and indices above them."""
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
