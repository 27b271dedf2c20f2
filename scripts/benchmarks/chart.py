"""The README's chart."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.benchmarks.measuring import Report
from scripts.benchmarks.peers import FETCH, FLOOR, LAST_TEN, MANY_WRITES, ONE_WRITE, OUR_STORE, OURS


def draw(report: Report, path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "logmem", "font.size": 9}):
        figure = Figure(figsize=(10, 4.2), layout="constrained")
        titles = (FETCH, LAST_TEN, MANY_WRITES, ONE_WRITE)
        for axes, title in zip(figure.subplots(2, 2).flat, titles, strict=True):
            results = {n: r for n, r in report.tables[title].items() if n not in (FLOOR, OUR_STORE)}
            names = sorted(results, key=lambda name: -results[name].cost)
            figures, unit = [results[name].figure for name in names], results[OURS].unit
            colours = ["#1f6feb" if name == OURS else "#a8b1bb" for name in names]
            bars = axes.barh(names, figures, color=colours)
            axes.bar_label(bars, [f"{figure:,.0f} {unit}" for figure in figures], padding=3)
            better = "more" if unit == "/s" else "less"
            axes.set_title(f"{title} ({better} is better)", loc="left", fontweight="bold", size=9)
            axes.set(xticks=[], xlim=(0, max(figures) * 1.25))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )
