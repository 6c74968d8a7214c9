"""Names the arrays that are missing, unexpected or of another shape."""

from collections.abc import Mapping, Sequence

from hyperjax.errors import UserError

Shape = Sequence[int | str]  # A word stands for any size.
_MOST_NAMES = 6


def require_none(
    owner: str, found: Mapping[str, Shape], wanted: Mapping[str, Shape], advice: str = ""
) -> None:
    faults = {
        "Missing keys": [name for name in wanted if name not in found],
        "Unexpected keys": [name for name in found if name not in wanted],
        "Shape mismatch": [
            f"{name} is {written(found[name])} and should be {written(shape)}"
            for name, shape in wanted.items()
            if name in found and not fits(found[name], shape)
        ],
    }
    sentences = [f"{fault}: {listed(names)}." for fault, names in faults.items() if names]
    if sentences:
        raise UserError(f"{owner}: the weights do not fit. {' '.join(sentences)}\n{advice}".strip())


def fits(found: Shape, wanted: Shape) -> bool:
    pairs = zip(found, wanted, strict=False)
    return len(found) == len(wanted) and all(a == b or isinstance(b, str) for a, b in pairs)


def written(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
