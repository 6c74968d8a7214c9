"""A history as pictures that a page holds within itself, for a report or a notebook."""

import base64
import html
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure

from hyperjax.tasks import figures
from hyperjax.training.checkpoints import History

_MOST_MARKERS = 30


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def svg_url(figure: Figure) -> str:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return data_url("image/svg+xml", file.getvalue())


def colour(run: int) -> str:
    """Ten strong colours, then their pale twins."""
    return colors.to_hex(colormaps["tab20"](2 * run % 20 + run // 10 % 2))


def curves(histories: Sequence[History], metrics: Sequence[str]) -> dict[str, str]:
    """Each of the ``metrics`` that was recorded, by epoch, under its heading.

    The page holds the legend, so that no name is drawn into a picture.
    """
    drawn = {figures.heading(name): _curve(histories, name) for name in dict.fromkeys(metrics)}
    return {heading: svg_url(figure) for heading, figure in drawn.items() if figure.axes[0].lines}


def _curve(histories: Sequence[History], metric: str) -> Figure:
    figure = Figure((4.6, 3), layout="constrained")
    axes = figure.subplots()
    styles = {f"train_{metric}": "--", f"validation_{metric}": "-", metric: "-"}
    for run, history in enumerate(histories):
        for key, style in styles.items():
            if points := [(epoch["epoch"], epoch[key]) for epoch in history if key in epoch]:
                marker = "o" if len(points) <= _MOST_MARKERS else ""
                axes.plot(*np.transpose(points), marker + style, markersize=3, color=colour(run))
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    if figures.is_share(metric):
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return figure


def as_html(facts: Mapping[str, str], history: History, metrics: Sequence[str]) -> str:
    """A small table beside the curves. Dashed lines are training, and solid ones validation."""
    rows = "".join(
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(fact)}</td></tr>"
        for name, fact in facts.items()
    )
    charts = "".join(
        f'<figure style="margin: 0"><figcaption>{html.escape(heading)} (dashed: training)'
        f'</figcaption><img width="300" src="{url}" alt="{html.escape(heading)} by epoch"></figure>'
        for heading, url in curves([history], metrics).items()
    )
    style = "display: flex; flex-wrap: wrap; gap: 1em; align-items: start"
    classes = "tex2jax_ignore mathjax_ignore"  # A name may hold dollar signs.
    return f'<div class="{classes}" style="{style}"><table>{rows}</table>{charts}</div>'
