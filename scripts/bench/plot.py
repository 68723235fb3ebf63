"""The lead over the best peer in each job, as a bar chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from table import duration, rounded

FASTER, SLOWER, FAINT = "#0969da", "#d1570a", "#d8dee4"


def write_plot(results: dict[str, Any], path: Path) -> None:
    rows = [row for row in results["rows"] if "lead" in row]
    leads = [row["lead"] for row in rows]
    places = range(len(rows))
    # An opaque background keeps it readable on a dark page.
    figure = Figure(
        (10, 1.2 + 0.33 * len(rows)), facecolor="white", layout="constrained"
    )
    figure.suptitle(
        f"pserver's speed over the best tuned peer's ({results['cpu']}, {results['cores']} cores)",
        weight="bold",
    )
    axes = figure.subplots()
    colors = [FASTER if lead >= 1 else SLOWER for lead in leads]
    axes.barh(places, [lead - 1 for lead in leads], 0.65, left=1, color=colors)
    for place, lead in enumerate(leads):
        axes.text(max(lead, 1) * 1.06, place, f"{rounded(lead)}x", va="center")
    axes.axvline(1, color="black", linewidth=1)

    axes.set_xscale("log")
    axes.set_xlim(min([1, *leads]) / 1.3, max([1, *leads]) * 2.2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.set_xlabel("Log scale: pserver is faster to the right of 1x")
    axes.grid(axis="x", color=FAINT)
    axes.set_axisbelow(True)

    axes.set_yticks(places, [row["job"] for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    times = axes.secondary_yaxis("right")
    times.set_yticks(places, [both_times(row) for row in rows], color="#57606a")
    for each in axes, times:
        each.tick_params(length=0)
        each.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def both_times(row: dict[str, Any]) -> str:
    peer = row["best_peer"]
    return f"{duration(row['p50'])} vs {duration(row['peers'][peer]['p50'])} ({peer})"
