"""Prints the tables of docs/performance.md from what benchmarks.moe wrote.

python -m benchmarks.report RESULTS.json
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

from benchmarks.workload import ALL_SHAPES, GROUPS, TOKENS

OURS = "fi_compat"


def best_peer(cell):
    return min(cell["us"].keys() - {OURS}, key=cell["us"].get)


def speedup(cell):
    return cell["us"][best_peer(cell)] / cell["us"][OURS]


def _summary(results, group):
    def of_floor(cell):
        rate = results["bf16 rate" if "fp4" in ALL_SHAPES[cell["shape"]].format else "rate"]
        floor = max(cell["bytes"] / results["bandwidth"], cell["operations"] / rate)
        return floor / cell["us"][OURS]

    tuned, held_out = (
        [cell for cell in results["cells"] if cell["shape"] in some] for some in GROUPS[group]
    )
    even = [cell for cell in tuned if not cell["zipf"]]
    groups = {
        "Tuned shapes": even,
        "Tuned shapes, from 2048 tokens": [cell for cell in even if cell["tokens"] >= 2048],
        "Tuned shapes, Zipf routing": [cell for cell in tuned if cell["zipf"]],
        "Held-out shapes": [cell for cell in held_out if not cell["zipf"]],
        "Held-out shapes, Zipf routing": [cell for cell in held_out if cell["zipf"]],
    }
    yield "", "Cells", "Geometric mean", "Worst cell", "Roofline over our time"
    for name, cells in groups.items():
        if ratios := list(map(speedup, cells)):
            means = f"{geometric_mean(ratios):.3f}x", f"{min(ratios):.3f}x"
            yield name, len(cells), *means, f"{geometric_mean(map(of_floor, cells)):.2f}"


def _by_shape(results, text):
    rows = {}
    for cell in results["cells"]:
        if not cell["zipf"]:
            rows.setdefault(cell["shape"], []).append(text(cell))
    return [("Tokens", *TOKENS), *((shape, *texts) for shape, texts in rows.items())]


def show(results):
    rates = f"{results['bandwidth'] / 1e6:.2f} TB/s, FP8 {results['rate'] / 1e6:.0f} TFLOP/s"
    rates += f", bf16 {results['bf16 rate'] / 1e6:.0f} TFLOP/s"
    print(f"{results['gpu']}: copy {rates}")
    summaries = {
        f"{group}: the best peer's time over ours": [*_summary(results, group)] for group in GROUPS
    }
    tables = {title: rows for title, rows in summaries.items() if rows[1:]} | {
        "By cell, with that peer's initial": _by_shape(
            results, lambda cell: f"{speedup(cell):.2f}{best_peer(cell)[0]}"
        ),
        "Our microseconds": _by_shape(results, lambda cell: f"{cell['us'][OURS]:.0f}"),
    }
    for title, (head, *rows) in tables.items():
        print(f"\n{title}\n")
        for row in (head, ["---"] * len(head), *rows):
            print(f"| {' | '.join(map(str, row))} |")
    most = max(
        cell["scratch"][OURS] / cell["scratch"][best_peer(cell)] for cell in results["cells"]
    )
    print(f"\nOur scratch memory is at most {most:.2f} times that peer's.")


if __name__ == "__main__":
    show(json.loads(Path(sys.argv[1]).read_text()))
