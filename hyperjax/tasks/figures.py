"""How metrics are named and written in messages, tables and reports."""

from collections.abc import Iterable, Mapping
from typing import Any

_SHARES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "top5_accuracy": "top-5 accuracy",
    "mean_average_precision": "mAP",
    "average_precision": "average precision",
    "f1": "F1",
    "exact_match": "exact match",
    "mean_iou": "mean IoU",
    "iou": "IoU",
    "pixel_accuracy": "pixel accuracy",
}
_OTHERS = {"mae": "MAE", "rmse": "RMSE", "r2": "R²", "psnr": "PSNR", "examples": "images"}
_SHORT = {"balanced_accuracy": "balanced", "top5_accuracy": "top-5"}
_FORMATS = {"loss": "{:.4f}", "psnr": "{:.2f} dB", "examples": "{:,}", "pixels": "{:,}"}


def is_share(metric: str) -> bool:
    """Whether it runs from 0 to 1, and is shown as a percentage."""
    return metric in _SHARES


def title(metric: str) -> str:
    """For the middle of a sentence."""
    return (_SHARES | _OTHERS).get(metric) or metric.replace("_", " ")


def heading(metric: str) -> str:
    words = title(metric)
    return words[:1].upper() + words[1:] if words.partition(" ")[0].islower() else words


def written(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    return ("{:.2%}" if is_share(metric) else _FORMATS.get(metric, "{:.4g}")).format(value)


def sentence(metrics: Iterable[str], figures: Mapping[str, Any]) -> str:
    """As in "Accuracy 91.20%, loss 0.2511"."""
    first, *others = metrics
    words = {first: heading(first)} | {name: _SHORT.get(name, title(name)) for name in others}
    return ", ".join(f"{word} {written(name, figures[name])}" for name, word in words.items())
