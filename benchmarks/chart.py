"""The README's chart: for each workload, devloader, the best peer and torch, as multiples of torch's rate."""

from benchmarks.loaders import OURS, TORCH

_INK, _FAINT = "#1f2328", "#59636e"
_OURS, _PEER, _TORCH = "#0969da", "#8c959f", "#d0d7de"


def draw(races, path, caption):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.72 * len(races) + 0.9), layout="constrained", facecolor="white")
    figure.suptitle("Samples per second, as a multiple of torch's", color=_INK, fontweight="bold", x=0.01, ha="left")
    figure.supxlabel(caption, color=_FAINT, fontsize=8, x=0.01, ha="left")
    # Rates differ a thousandfold between workloads, so each has a scale of its own.
    for axes, race in zip(figure.subplots(len(races), squeeze=False).flat, races):
        colours = {OURS: _OURS, race.best_peer: _PEER, TORCH: _TORCH}
        rates = [race.median(loader) for loader in colours]
        bars = axes.barh(range(len(rates)), rates, height=0.84, color=list(colours.values()))
        names = [f"best peer: {it.title}" if it not in (OURS, TORCH) else it.title for it in colours]
        labels = [f"{rate / race.median(TORCH):.1f}x  {name}" for rate, name in zip(rates, names)]
        axes.bar_label(bars, labels, padding=4, fontsize=9, color=_INK)[0].set_fontweight("bold")
        axes.set(xlim=(0, max(rates) * 1.7), ylim=(len(rates) - 0.4, -0.6), xticks=[], yticks=[])
        axes.set_ylabel(race.workload.title.replace(", ", "\n"), rotation=0, ha="right", va="center", color=_INK)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(_FAINT)
    with matplotlib.rc_context({"svg.hashsalt": "devloader"}):  # the same figures give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})
