"""Draws time against batch size, one panel per model."""

from pathlib import Path

from matplotlib.figure import Figure

# A contender's label, colour and line.
STYLES = {
    "baseline": ("partial_sort baseline", "#009e73", "-"),
    "moe-router": ("moe-router", "#0050b2", "-"),
    "scoring": ("the baseline's scoring alone", "#777777", "--"),
    "reading": ("reading the logits", "#777777", ":"),
}


def plot_times(models: dict[str, dict[str, dict[int, float]]], title: str, path: Path) -> None:
    """`models` holds microseconds by model, contender and tokens."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for panel, (model, lines) in zip(panels, models.items(), strict=True):
        for name, times in lines.items():
            label, colour, line = STYLES[name]
            width, marker = 2.5 if name == "moe-router" else 1.3, "." if line == "-" else ""
            panel.loglog(
                list(times),
                list(times.values()),
                line,
                c=colour,
                lw=width,
                marker=marker,
                label=label,
            )
        tokens = list(lines["moe-router"])
        panel.set(title=model, xlabel="tokens per call")
        panel.set_xticks(tokens, map(str, tokens))
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("microseconds per call")
    figure.suptitle(title)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
