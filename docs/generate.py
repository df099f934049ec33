"""Writes the tables of docs/support.md and docs/defects.md from the planner and the defect table.

python -m docs.generate
"""

import re

import fi_compat as fc
from fi_compat import gpus, models, plan
from fi_compat.probing.markers import MARKERS
from fi_compat.versions.defects import DEFECTS
from tests.rig.matrix import PINS, ROOT
from tests.rig.releases import release

# Models that the planner cannot tell apart share a column.
COLUMNS = {
    "Qwen3 30B, 235B, VL, Omni": "qwen3-30b-a3b",
    "Qwen3-Coder": "qwen3-coder-480b",
    "Qwen3-Next": "qwen3-next-80b",
    "DeepSeek-V3": "deepseek-v3",
    "Kimi-K2": "kimi-k2",
    "DeepSeek-V2-Lite": "deepseek-v2-lite",
    "Llama 4 Scout": "llama4-scout",
    "Llama 4 Maverick": "llama4-maverick",
}


def table(*rows):
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def support():
    rows = [["FlashInfer", *COLUMNS]]
    for pin in (pin for pin in PINS.values() if not pin.nightly):
        build, row = fc.probe(release(pin.version)), [pin.version]
        for name in COLUMNS.values():
            chosen = plan.choose(build, gpus.named("b200"), models.named(name), "trtllm")
            calls = chosen._recipe.from_logits.calls
            row.append(f"{chosen.routing}{f', {calls} calls' * (calls > 1)} ({pin.levels[-1]})")
        rows.append(row)
    return table(*rows)


def _detection(defect):
    if defect.marker is None:
        return "assumed of every build"
    parts = dict.fromkeys(clue.part for clue in MARKERS.get(defect.marker, ()))
    return f"source: {', '.join(parts or ('per-tensor op', 'launcher'))}"


def defects():
    rows = [["Id", "Builds", "Trigger", "Symptom", "Remedy", "Detected by", "Evidence"]]
    for each in DEFECTS.values():
        name = f"[`{each.id}`]({each.link})" if each.link else f"`{each.id}`"
        cells = each.releases, each.trigger, each.symptom, each.remedy
        rows.append([name, *cells, _detection(each), each.evidence])
    return table(*rows)


def pages():
    """Yield each page's path, and its text with the generated part brought up to date."""
    for name, make in (("support", support), ("defects", defects)):
        path = ROOT / "docs" / f"{name}.md"
        head, marker, _ = re.split(r"(<!-- .*docs.generate.* -->\n)", path.read_text())
        yield path, f"{head}{marker}\n{make()}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
