"""plot.py's pictures, drawn with matplotlib and without a screen."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nanocope.analysis.counts import Head, visible
from nanocope.analysis.curves import IN_BITS, Curve, Curves
from nanocope.cli.errors import extra

FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Micro Hei")
STYLE = {
    "text.parse_math": False,  # $x$ is text
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888",
}
TITLES = {
    ("step", "loss"): "training loss",
    ("step", "val_loss"): "validation loss",
    ("length", "loss"): "loss over the split, by window length",
    ("context", "loss"): "loss on the same targets",
    ("position", "loss"): "loss by position in the window",
    ("distance", "gain"): "gain from an earlier copy",
}
UNITS = {"loss": "nats per token", "val_loss": "nats per token", "error": "%", "sequence_error": "%", "mfu": "%"}
BY_LAYER = "mean_gate/layer"  # and its number
SIGNATURE = "drawn by nanocope"  # in each picture's metadata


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
        fig.savefig(path, dpi=120, metadata={"Creator": SIGNATURE})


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
    maps = (
        ("gates", head.gates, "Greens"),
        ("counts (positions)", head.counts, "Blues"),
        ("attention", head.attention, "Oranges"),
        ("attention from position alone", head.by_position, "Oranges"),
    )
    axes = fig.subplots(1, 4, sharey=True)
    blend = "nearest" if len(head.seen) <= 240 else "antialiased"  # beyond that, cells are smaller than pixels
    for ax, (title, values, colors) in zip(axes, maps, strict=True):
        # Attention is mostly small weights, which a square root keeps visible.
        norm = extra("matplotlib.colors").PowerNorm(0.5 if colors == "Oranges" else 1, 0, max(1, values.max()))
        image = ax.imshow(np.ma.array(values, mask=~head.seen), colors, norm, interpolation=blend)
        fig.colorbar(image, ax.inset_axes((0.8, 0.5, 0.04, 0.45))).outline.set_visible(False)
        ax.set(title=title, xlabel="key")
        ax.locator_params(integer=True, nbins=5)
    axes[0].set_ylabel("query")


def draw_curves(curves: Curves, path: Path) -> None:
    """A panel for each figure, in which a run always has one look. Then a panel for each run's gates by layer."""
    names = list(dict.fromkeys(name for runs in curves.values() for name in runs))
    panels = [(x, y) for x, y in curves if not y.startswith(BY_LAYER)]
    panels.sort(key=lambda axes: (axes[0] != "step", (axes[0], axes[1].removesuffix(IN_BITS)) not in TITLES, axes))
    gates: dict[str, dict[int, Curve]] = {}  # by run and layer
    for (_, y), runs in curves.items():
        if y.startswith(BY_LAYER):
            for name, curve in runs.items():
                gates.setdefault(name, {})[int(y.removeprefix(BY_LAYER))] = curve

    columns, lines = min(3, len(panels) + len(gates)), {}
    rows = math.ceil((len(panels) + len(gates)) / columns)
    with figure(path, 4.5 * columns, 3.2 * rows + 0.2 * len(names) / columns) as fig:
        for number, (x, y) in enumerate(panels, 1):
            ax, name = fig.add_subplot(rows, columns, number, xlabel=x), y.removesuffix(IN_BITS)
            unit = "bits per byte" if y != name else UNITS.get(name.partition("/")[0])
            ax.set(title=TITLES.get((x, name)) or drawable([name])[0], ylabel=unit)
            for name, curve in curves[x, y].items():
                style, color = divmod(names.index(name), 10)  # there are ten colours
                lines[name] = draw_line(ax, curve, f"C{color}", linestyle=("-", "--", ":")[style % 3])
            if x != "step":
                size_axis(ax, {size for curve in curves[x, y].values() for size in curve})
        for number, (name, layers) in enumerate(gates.items(), len(panels) + 1):
            ax = fig.add_subplot(rows, columns, number, xlabel="step")
            ax.set(title=f"mean gate by layer\n{drawable([name])[0]}", ylim=(0, 1))
            for layer, curve in sorted(layers.items()):
                draw_line(ax, curve, extra("matplotlib").colormaps["viridis"](layer / (max(layers) + 1)), label=layer)
            ax.legend(ncols=6, fontsize=7, frameon=False, handlelength=1, columnspacing=1)
        if lines:
            fig.legend(lines.values(), drawable(list(lines)), loc="outside lower center", ncols=columns, frameon=False)


def draw_line(ax: Any, curve: Curve, color: Any, **style: Any) -> Any:
    """The mean of the seeds, on a band from their least to their greatest."""
    x, seeds = list(curve), list(curve.values())
    ax.grid(True, alpha=0.3)
    ax.fill_between(x, list(map(min, seeds)), list(map(max, seeds)), color=color, alpha=0.2, linewidth=0)
    (line,) = ax.plot(x, list(map(np.mean, seeds)), color=color, marker="." if len(x) < 50 else "", **style)
    return line


def size_axis(ax: Any, sizes: Iterable[float]) -> None:
    """Numbers of tokens, on a logarithmic x axis."""
    ticks = sorted(sizes)
    ticks = ticks[:: -1 - len(ticks) // 9]  # as many as fit, from the largest
    ax.set_xscale("log", base=2)
    ax.set_xticks(ticks, [f"{size:,.0f}" for size in ticks])
    ax.minorticks_off()
