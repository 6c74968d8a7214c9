"""A picture of result files: the first metric against parameters and time, or the times alone."""

import io
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hyperjax.errors import UserError
from hyperjax.results.comparison import Comparison, names
from hyperjax.tasks import figures
from hyperjax.training.curves import colour

Variant = dict[str, Any]
_MARKERS = "osD^v"


def as_bytes(comparisons: Sequence[Comparison], file_format: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):  # A name may hold dollar signs.
        draw(comparisons).savefig(file, format=file_format, dpi=150, bbox_inches="tight")
    return file.getvalue()


def draw(comparisons: Sequence[Comparison]) -> Figure:
    """The test figure or, where there is none, that of validation. With neither, the times."""
    variants = [variant for whole in comparisons for variant in whole["variants"]]
    labelled = list(zip(_labels(comparisons), variants, strict=True))
    if len({_metric(variant) for variant in variants}) > 1:
        raise UserError("These runs have different tasks, so no one plot holds them.")
    for split in ("test", "validation"):
        if scored := [(label, v) for label, v in labelled if _values(v, split)]:
            return _against_costs(scored, split)
    if timed := [(label, variant["time"]) for label, variant in labelled if "time" in variant]:
        return _times(timed)
    raise UserError("There is nothing to plot: no run has finished, and none has been timed.")


def _labels(comparisons: Sequence[Comparison]) -> list[str]:
    columns = [
        [cell if title in ("Config", "Model") else f"{title}={cell}" for cell in cells]
        for title, cells in names(comparisons).items()
    ]
    return [" ".join(words) for words in zip(*columns, strict=True)]


def _metric(variant: Variant) -> str:
    return next(iter(variant["metrics"]))


def _values(variant: Variant, split: str) -> list[float]:
    """Shares are in percent."""
    metric = _metric(variant)
    found = (run[f"{split}_{metric}"] for run in variant["runs"])
    return [(100 if figures.is_share(metric) else 1) * x for x in found if x is not None]


def _training_ms(variant: Variant) -> float:
    return 1000 / statistics.median(run["images_per_second"] for run in variant["runs"])


def _against_costs(labelled: Sequence[tuple[str, Variant]], split: str) -> Figure:
    costs: dict[str, Callable[[Variant], float | None]] = {
        "Parameters": lambda variant: variant["parameters"],
        "Training, ms an image": _training_ms,
    }
    if any("time" in variant for _, variant in labelled):
        costs["Inference, ms an image"] = lambda v: v.get("time", {}).get("inference_ms")
    figure = Figure((3.6 * len(costs), 3.2), layout="constrained")
    panels = figure.subplots(1, len(costs), sharey=True)
    styles: list[dict[str, Any]] = [
        {"color": colour(index), "marker": _MARKERS[index % len(_MARKERS)], "linestyle": ""}
        for index in range(len(labelled))
    ]
    for axes, (title, cost_of) in zip(panels, costs.items(), strict=True):
        for (_, variant), style in zip(labelled, styles, strict=True):
            values = _values(variant, split)
            if (cost := cost_of(variant)) is not None:
                spread = statistics.stdev(values) if len(values) > 1 else None
                axes.errorbar(cost, statistics.mean(values), spread, capsize=3, **style)
        axes.set_xlim(0, 1.1 * axes.dataLim.x1)  # From zero, so that ratios can be seen.
        _finish(axes, title)
    panels[0].xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    metric = _metric(labelled[0][1])
    panels[0].set_ylabel(
        f"{split.title()} {figures.title(metric)}" + ", %" * figures.is_share(metric)
    )
    marks = [Line2D([], [], **style) for style in styles]
    labels = [label for label, _ in labelled]
    figure.legend(marks, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _times(labelled: Sequence[tuple[str, dict[str, Any]]]) -> Figure:
    works = [w for w in ("training", "inference") if any(t[f"{w}_ms"] for _, t in labelled)]
    figure = Figure((3 + 3.2 * len(works), 0.8 + 0.3 * len(labelled)), layout="constrained")
    panels = figure.subplots(1, len(works), sharey=True, squeeze=False)[0]
    for axes, work in zip(panels, works, strict=True):
        for row, (_, time) in enumerate(labelled):
            if time[f"{work}_ms"]:
                axes.barh(row, time[f"{work}_ms"], color=colour(0))
        _finish(axes, f"{work.title()}, ms an image")
    panels[0].set_yticks(range(len(labelled)), [label for label, _ in labelled])
    panels[0].invert_yaxis()
    return figure


def _finish(axes: Axes, title: str) -> None:
    axes.set_xlabel(title)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
