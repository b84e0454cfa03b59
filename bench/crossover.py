"""Draws the curves of `tilewright bench crossover --json`.

crossover.py CASES.json PICTURE.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

STYLES = {"auto": "ko", "rule": "rx"}


def main() -> None:
    cases = json.loads(Path(sys.argv[1]).read_text())["cases"]
    ops, sides = (list(dict.fromkeys(case[key] for case in cases)) for key in ("op", "data"))
    figure = Figure(figsize=(3.2 * len(ops), 3 * len(sides)), layout="constrained")
    grid = figure.subplots(len(sides), len(ops), sharex=True, sharey=True, squeeze=False)
    for side, row in zip(sides, grid, strict=True):
        for op, axes in zip(ops, row, strict=True):
            for way in sorted(cases[0]["us"], key=lambda way: way in STYLES):
                shown = [case for case in cases if (case["op"], case["data"]) == (op, side) and way in case["us"]]
                sizes, times = [case["elements"] for case in shown], [case["us"][way] for case in shown]
                axes.loglog(sizes, times, STYLES.get(way, "-"), label="5× rule" if way == "rule" else way, markersize=4)
            axes.set(title=f"{op}, data on {side}", xlabel="elements", ylabel="µs")
            axes.label_outer()
            axes.minorticks_off()
    grid[0][0].legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
