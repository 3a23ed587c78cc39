"""Draws the chart in docs/performance.md from the results that `training.py --save` left."""

import argparse
from pathlib import Path

import matplotlib
import results
from matplotlib.figure import Figure
from training import EVERYDAY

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


def draw_machine(axes, workloads, names):
    rows = {name: speeds(result["entrants"]) for name, result in workloads.items()}
    for place, (family, colour) in enumerate(COLOURS.items(), -1):
        own = {names.index(name): row[family] for name, row in rows.items() if family in row}
        places = [i + place * BAR for i in own]
        bars = axes.barh(places, list(own.values()), BAR, color=colour, label=family)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.15, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    machine = next(iter(workloads.values()))["machine"]
    title = "{cores} cores of {target}, {vector_bits}-bit vectors".format(**machine)
    axes.set_title(title, loc="left", fontsize=10)


def draw(machines, path):
    found = {name for workloads in machines for name in workloads}
    names = sorted(found, key=lambda name: (name not in EVERYDAY, name))
    figure = Figure((1 + 4 * len(machines), 1.2 + 0.6 * len(names)), layout="constrained")
    [panels] = figure.subplots(1, len(machines), sharex=True, sharey=True, squeeze=False)
    for axes, workloads in zip(panels, machines, strict=True):
        draw_machine(axes, workloads, names)
    axes.invert_yaxis()
    figure.suptitle("Training steps a second, each library at its best, over the fastest peer's")
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, frameon=False, loc="outside lower center", ncols=len(COLOURS))
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})  # The same results give the same file.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="FOLDER")
    default = Path(__file__).parent.parent / "docs" / "performance.svg"
    parser.add_argument("--out", type=Path, default=default)
    options = parser.parse_args()
    saved = sorted(options.results.glob("*/training.json"), reverse=True)
    if not saved:
        parser.error(f"{options.results} has no results; run training.py --save")
    draw([results.load(path.parent, "training") for path in saved], options.out)


if __name__ == "__main__":
    main()
