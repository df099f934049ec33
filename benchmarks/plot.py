"""Draws benchmarks.moe's JSON as the figure in docs/performance.md. Needs matplotlib.

python -m benchmarks.plot RESULTS.json docs/performance.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.report import speedup
from benchmarks.workload import HELD_OUT, TOKENS


def main(source, target):
    results = json.loads(Path(source).read_text())
    cells = [cell for cell in results["cells"] if not cell["zipf"]]
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    for shape in dict.fromkeys(cell["shape"] for cell in cells):
        speedups = [speedup(cell) for cell in cells if cell["shape"] == shape]
        axes.semilogx(TOKENS, speedups, "--" if shape in HELD_OUT else "-", label=shape)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(TOKENS, TOKENS)
    axes.minorticks_off()
    axes.set(xlabel="tokens", ylabel="speed relative to the best peer", title=results["gpu"])
    axes.legend(frameon=False, ncols=2, title="dashed: held out", fontsize="small")
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
