"""The plot of the convergence check."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

_SMOOTHING = 50


def convergence(runs, mean_bound, path):
    """Each run's loss, and its gap to the dense run's, as means over 50 steps."""

    def smooth(values):
        means = np.convolve(values, np.ones(_SMOOTHING) / _SMOOTHING, "valid")
        return np.arange(len(means)) + _SMOOTHING / 2, means

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    for name, losses in runs.items():
        (line,) = loss.plot(*smooth(losses), label=name, linewidth=1)
        if name != "dense":
            gap.plot(*smooth(abs(losses / runs["dense"] - 1)), color=line.get_color(), linewidth=1)
    gap.axhline(mean_bound, color="black", linestyle=":", label="bound on the mean")
    loss.set(xlabel="Step", ylabel="Loss, nats a byte")
    gap.set(xlabel="Step", ylabel="Gap to the dense run", yscale="log")
    gap.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    loss.legend(frameon=False)
    gap.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)
