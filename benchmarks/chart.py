"""The README's chart of whole steps."""

from fastdp.bench.race import Times

STYLES = {
    "fastdp": ("fastdp", "#0b62c4"),
    "sharded": ("fastdp, shard=True", "#5aa2f0"),
    "ddp": ("DDP, tuned", "#5f6b7a"),
    "zero": ("ZeroRedundancyOptimizer", "#939dab"),
    "fsdp2": ("FSDP2", "#c3c9d2"),
}


def draw(results: dict[str, dict[str, Times]], path: str) -> None:
    from matplotlib.figure import Figure  # only charts need it

    figure = Figure(figsize=(9.5, 2.6), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (model, times) in zip(panels, results.items(), strict=True):
        names = [name for name in STYLES if name in times]
        for name in names:
            (label, colour), median = STYLES[name], times[name].median
            low, high = times[name].quartiles
            whisker = {"xerr": [[median - low], [high - median]], "error_kw": {"linewidth": 0.8}}
            bar = axes.barh(label, median, color=colour, **whisker)
            axes.bar_label(bar, [f"{median:.0f}"], padding=3, fontsize=9)
        axes.set_title(f"{model}: {times['ddp'].over(times['fastdp']):.2f}x", loc="left")
        axes.set(xticks=[], ylim=(len(names) - 0.4, -0.6))
        axes.margins(x=0.25)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("ms per training step on two CPU ranks: median and quartiles", fontsize=9)
    figure.savefig(path)
