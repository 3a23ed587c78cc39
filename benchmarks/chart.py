"""Draws the chart in docs/performance.md from the results that `training.py --save` left."""

import argparse
from pathlib import Path

import matplotlib
import results
from matplotlib.figure import Figure

COLOURS = {"numflow": "#0072b2", "JAX": "#e69f00", "PyTorch": "#999999"}
BAR = 0.27


def speeds(entrants):
    """Each library's at its best, where the fastest peer's is 1."""
    times = {"numflow": 1.0}
    for entrant, row in entrants.items():
        if (family := entrant.split()[0]) != "numflow":
            times[family] = min(times.get(family, row["over_numflow"]), row["over_numflow"])
    fastest = min(time for family, time in times.items() if family != "numflow")
    return {family: fastest / time for family, time in times.items()}


def draw(workloads, path):
    rows = {name: speeds(result["entrants"]) for name, result in workloads.items()}
    names = sorted(rows, key=lambda name: -rows[name]["numflow"])
    machines = {"{cores} cores of {processor}".format(**r["machine"]) for r in workloads.values()}
    figure = Figure((7.5, 1.2 + 0.6 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, (family, colour) in enumerate(COLOURS.items(), -1):
        own = {i: rows[name][family] for i, name in enumerate(names) if family in rows[name]}
        if not own:
            continue
        places = [i + place * BAR for i in own]
        bars = axes.barh(places, list(own.values()), BAR, color=colour, label=family)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Training steps a second, each library at its best", loc="left")
    axes.set_xlabel(f"Relative to the fastest peer, on {'; '.join(sorted(machines))}")
    figure.legend(frameon=False, loc="outside right upper")
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})  # The same results give the same file.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="FOLDER")
    default = Path(__file__).parent.parent / "docs" / "performance.svg"
    parser.add_argument("--out", type=Path, default=default)
    options = parser.parse_args()
    draw(results.load(options.results, "training"), options.out)


if __name__ == "__main__":
    main()
