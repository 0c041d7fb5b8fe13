"""Draws the manual's pictures: ``python -m docs.pictures``. Needs matplotlib.

Masks come from the tests' reference, orders from `ContextParallel`, and speeds from the table in
performance.md, so that no picture has facts of its own.
"""

import io
from pathlib import Path

import numpy as np
from matplotlib import rcParams
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from harness.structure import whole_rows
from te_compat import ContextParallel
from te_compat._src.reference import visibility

DOCS = Path(__file__).parent
COLOURS = np.array([to_rgb(x) for x in ("#0072b2", "#c85200", "#008660", "#a8508c")])
GREY = np.array(to_rgb("#e8e8e8"))


def cells(axes, colours, labels=None):
    """A grid of squares, from ``[rows, columns, 3]`` colours."""
    axes.pcolormesh(colours, edgecolors="white", linewidth=1)
    axes.set(aspect="equal", xticks=[], yticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (row, column), label in np.ndenumerate([] if labels is None else labels):
        axes.text(column + 0.5, row + 0.5, label, ha="center", va="center_baseline", color="white")


def title(options):
    return "\n".join(f"{name}={value!r}".replace("'", '"') for name, value in options.items())


def mask(axes, q_ids, kv_ids, **options):
    """The keys that each query sees, in its document's colour."""
    (visible,) = visibility(([q_ids], [kv_ids]), **options)
    cells(axes, np.where(visible[..., None], COLOURS[np.array(q_ids) - 1, None], GREY))
    axes.set(xlabel="keys", ylabel="queries")


def masks():
    ids = [1] * 5 + [2] * 2 + [3] * 4 + [0] * 2
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    calls = {}, dict(is_causal=True), dict(is_causal=True, local_window_size=(2, 0))
    for axes, options in zip(figure.subplots(1, 3), calls, strict=True):
        mask(axes, ids, ids, **options)
        axes.set_xticks(np.arange(len(ids)) + 0.5, ids)
        axes.set_yticks(np.arange(len(ids)) + 0.5, ids)
        axes.set(xlabel="ids of the keys", ylabel="ids of the queries")
        axes.set_title(title(options) or "ids alone", family="monospace")
    return figure


def structure():
    figure = Figure(figsize=(6.4, 3.5), layout="constrained")
    runs = dict(
        bidirectional=[0, 0, 1, 1, 1, 1, 0, 2, 2, 2, 0], branches=[0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 3]
    )
    for axes, (name, values) in zip(figure.subplots(1, 2), runs.items(), strict=True):
        (visible,) = whole_rows(
            np.ones((1, len(values)), int), (None, 0), **{name: np.array([values])}
        )
        cells(axes, np.where(visible[..., None], COLOURS[values, None], GREY))
        axes.set_xticks(np.arange(len(values)) + 0.5, values)
        axes.set_yticks(np.arange(len(values)) + 0.5, values)
        axes.set(xlabel="values of the keys", ylabel="values of the queries")
        axes.set_title(name, family="monospace")
    return figure


def alignments():
    figure = Figure(figsize=(6.4, 1.9), layout="constrained")
    for axes, alignment in zip(figure.subplots(1, 2), ("top_left", "bottom_right"), strict=True):
        mask(axes, [1] * 3, [1] * 6, is_causal=True, causal_alignment=alignment)
        axes.set_title(title(dict(causal_alignment=alignment)), family="monospace")
    return figure


def orders(ranks=4, length=16):
    names = {
        "by default\nstripes: TE's Striped": {},
        "stripe_size=2\nwide stripes": dict(stripe_size=2),
        'layout="bshd"\nchunks: TE\'s DualChunkSwap': dict(layout="bshd"),
        "load_balanced=False": dict(load_balanced=False),
    }
    tokens = np.arange(length)[None]
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    for row, (axes, name) in enumerate(zip(figure.subplots(len(names)), names, strict=True)):
        order = ContextParallel("context", ranks, **names[name]).reorder(tokens)
        cells(axes, COLOURS[tokens * ranks // length], order)
        axes.set_yticks([0.5], [name])
        if row == 0:
            centres = (np.arange(ranks) + 0.5) * length / ranks
            axes.set_xticks(centres, [f"rank {rank}" for rank in range(ranks)])
            axes.tick_params(labeltop=True, labelbottom=False)
    return figure


def peers():
    section = (DOCS / "performance.md").read_text().split("## Beside other kernels")[1]
    table = next(part for part in section.split("\n\n") if part.startswith("| Shape"))
    header, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    shapes, rivals = columns["Shape"], header[header.index("TFLOP/s") + 1 :]

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for rival, colour, marker in zip(rivals, COLOURS, "osD^", strict=True):
        ratios = [np.nan if cell == "-" else float(cell) for cell in columns[rival]]
        axes.plot(ratios, shapes, marker, color=colour, label=rival, alpha=0.85)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="te_compat's time over the rival's, forward and backward")
    ticks = 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2
    axes.set_xticks(ticks, map(str, ticks))
    axes.text(1, 1.02, "te_compat is faster  ", ha="right", transform=axes.get_xaxis_transform())
    axes.text(1, 1.02, "  the rival is faster", transform=axes.get_xaxis_transform())
    axes.grid(axis="y", color=GREY)
    axes.invert_yaxis()
    axes.legend(loc="upper left", framealpha=1)
    return figure


def main():
    rcParams.update({"font.size": 10, "axes.titlesize": 10})
    for draw in masks, structure, alignments, orders, peers:
        drawn = io.BytesIO()
        draw().savefig(drawn, dpi=110, facecolor="white", bbox_inches="tight")
        # A palette makes the file a third of the size.
        picture = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
        picture.save(DOCS / "images" / f"{draw.__name__}.png", optimize=True)


if __name__ == "__main__":
    main()
