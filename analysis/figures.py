"""plot.py's pictures, drawn with matplotlib and without a screen."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nanocope.analysis.counts import Head, visible
from nanocope.cli.errors import extra

Curves = dict[tuple[str, str], dict[str, list[tuple[float, float]]]]  # by x and y, then by run: the points
FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Micro Hei")
STYLE = {
    "text.parse_math": False,  # $x$ is text
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888",
}
TITLES = {"loss": "training loss", "val_loss": "validation loss"}


def fonts() -> list[str]:
    installed = extra("matplotlib.font_manager").get_font_names()
    return [name for name in FONTS if name in installed]


def drawable(texts: list[str]) -> list[str]:
    """A character that none of the fonts has is written as its escape, not as an empty box."""
    manager = extra("matplotlib.font_manager")
    known = set().union(*(manager.get_font(manager.findfont(name)).get_charmap() for name in fonts()))
    return ["".join(c if ord(c) in known else ascii(c)[1:-1] for c in visible(text)) for text in texts]


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Any]:
    with extra("matplotlib.style").context(["default", STYLE | {"font.family": fonts()}]):
        fig = extra("matplotlib.figure").Figure((width, height), layout="constrained")
        yield fig
        path.parent.mkdir(parents=True, exist_ok=True)
        fig.savefig(path, dpi=120)


def draw_heads(heads: list[Head], tokens: list[str], path: Path) -> None:
    with figure(path, 12, 5.8 * len(heads)) as fig:
        for head, part in zip(heads, fig.subfigures(len(heads), squeeze=False).flat, strict=True):
            top, bottom = part.subfigures(2, height_ratios=(3.1, 2.7))
            draw_last_row(top, head, drawable(tokens[-100:]))
            draw_maps(bottom, head)


def draw_last_row(fig: Any, head: Head, tokens: list[str]) -> None:
    """The last token's view of the text."""
    x = np.arange(len(head.gates))[-len(tokens) :]
    axes = fig.subplots(3, sharex=True)
    axes[0].set_title(f"{head.name.capitalize()}: looking back from the last token", loc="left", size=12)
    rows = (
        ("gate", head.gates, "#2a9d6f"),
        ("count", head.counts, "#3b78c3"),
        ("attention", head.attention, "#e0662b"),
    )
    for ax, (name, values, color) in zip(axes, rows, strict=True):
        ax.bar(x, values[-1, x], 0.8, color=color)
        ax.set_ylabel(name, color=color, size=11, rotation=0, ha="right", va="center", labelpad=6)
        ax.tick_params("x", length=0)
    axes[0].set(ylim=(0, 1), xlim=(x[0] - 0.7, x[-1] + 0.7))
    fits = 130 // len(tokens)  # characters of a level label; longer ones are turned, and shown only once
    axes[0].tick_params(labelbottom=max(map(len, tokens)) <= fits)
    axes[2].set_xticks(x, [token if len(token) <= 12 else token[:11] + "…" for token in tokens])
    for label in axes[2].get_xticklabels():
        label.set_rotation(90 * (len(label.get_text()) > fits))
    fig.align_ylabels()


def draw_maps(fig: Any, head: Head) -> None:
    """Every token's view: a row each."""
    future = np.triu(np.ones_like(head.gates, bool), 1)
    maps = (
        ("gates", head.gates, "Greens"),
        ("counts (positions)", head.counts, "Blues"),
        ("attention", head.attention, "Oranges"),
        ("attention from position alone", head.by_position, "Oranges"),
    )
    axes = fig.subplots(1, 4, sharey=True)
    blend = "nearest" if len(future) <= 240 else "antialiased"  # beyond that, cells are smaller than pixels
    for ax, (title, values, colors) in zip(axes, maps, strict=True):
        # Attention is mostly small weights, which a square root keeps visible.
        norm = extra("matplotlib.colors").PowerNorm(0.5 if colors == "Oranges" else 1, 0, max(1, values.max()))
        image = ax.imshow(np.ma.array(values, mask=future), colors, norm, interpolation=blend)
        fig.colorbar(image, ax.inset_axes((0.8, 0.5, 0.04, 0.45))).outline.set_visible(False)
        ax.set(title=title, xlabel="key")
        ax.locator_params(integer=True, nbins=5)
    axes[0].set_ylabel("query")


def draw_curves(curves: Curves, path: Path) -> None:
    """A panel for each measure. A run has one colour in all of them."""
    names = list(dict.fromkeys(name for runs in curves.values() for name in runs))
    columns, lines = min(3, len(curves)), {}
    rows = math.ceil(len(curves) / columns)
    with figure(path, 4.5 * columns, 3.2 * rows + 0.2 * len(names) / columns) as fig:
        for panel, (x, y) in enumerate(sorted(curves, key=lambda xy: (xy[0] != "step", xy[1] not in TITLES, xy))):
            ax = fig.add_subplot(rows, columns, panel + 1, xlabel=x)
            ax.set_title(y if x == "length" else TITLES.get(y) or f"{drawable([y])[0]} (%)")
            ax.grid(alpha=0.3)
            for name, points in curves[x, y].items():
                style = ".-" if len(points) < 50 else "-"
                (lines[name],) = ax.plot(*zip(*sorted(points), strict=True), style, c=f"C{names.index(name)}")
            if x == "length":
                lengths = sorted({length for points in curves[x, y].values() for length, _ in points})
                ax.set_xscale("log", base=2)
                ax.set_xticks(lengths, [f"{length:.0f}" for length in lengths])
                ax.minorticks_off()
        fig.legend(lines.values(), drawable(list(lines)), loc="outside lower center", ncols=columns, frameon=False)
