"""Draws benchmarks.moe's JSON as the figure in docs/performance.md. Needs matplotlib.

python -m benchmarks.plot RESULTS.json docs/performance.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.workload import SHAPES, TOKENS


def main(source, target):
    results = json.loads(Path(source).read_text())
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for shape, marker in zip(SHAPES, "os^D", strict=True):
        cells = {cell["tokens"]: cell for cell in results["cells"] if cell["shape"] == shape}
        speedups = [cells[tokens]["peer_us"] / cells[tokens]["us"] for tokens in TOKENS]
        axes.semilogx(TOKENS, speedups, marker=marker, label=shape)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(TOKENS, TOKENS)
    axes.minorticks_off()
    axes.set(xlabel="tokens", ylabel="speed relative to vLLM", title=results["gpu"])
    axes.legend(frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
