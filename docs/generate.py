"""Writes docs/builds.svg and the tables of docs/{support,defects}.md from the planner.

python -m docs.generate
"""

import collections
import dataclasses
import functools
import re

import fi_compat as fc
from docs import picture
from fi_compat import models, plan
from fi_compat.cli.engines.verdict import judge
from fi_compat.cli.readiness import Readiness
from fi_compat.engines import deployment, engine
from fi_compat.engines.deployment import Deployment
from fi_compat.models import families, keys
from fi_compat.probing.markers import MARKERS
from fi_compat.spec import formats, gpus
from fi_compat.versions.known_defects import DEFECTS
from tests.engines import wheels
from tests.rig.matrix import ENGINES, PINS, ROOT
from tests.rig.releases import release

# Models that the planner cannot tell apart share a column: its title, and the picture's heading.
COLUMNS = {
    "qwen3-30b-a3b": ("Qwen3 30B, 235B, VL, Omni", ("Qwen3", "")),
    "qwen3-coder-480b": ("Qwen3-Coder", ("Qwen3", "Coder")),
    "qwen3-next-80b": ("Qwen3-Next", ("Qwen3", "Next")),
    "deepseek-v3": ("DeepSeek-V3", ("DeepSeek", "V3")),
    "kimi-k2": ("Kimi-K2", ("Kimi", "K2")),
    "deepseek-v2-lite": ("DeepSeek-V2-Lite", ("DeepSeek", "V2-Lite")),
    "llama4-scout": ("Llama 4 Scout", ("Llama 4", "Scout")),
    "llama4-maverick": ("Llama 4 Maverick", ("Llama 4", "Maverick")),
}
FORMATS = {
    "Block": (formats.BLOCK_FP8, False),
    "Per-tensor, static": (formats.PER_TENSOR_FP8, True),
    "Per-channel": (formats.PER_CHANNEL_FP8, False),
    "MXFP8": (formats.MXFP8, False),
    "NVFP4": (formats.NVFP4, True),
    "MXFP4": (formats.MXFP4, False),
}


def table(*rows):
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


@functools.cache
def builds():
    return {name: fc.probe(release(name)) for name, pin in PINS.items() if not pin.nightly}


def _on_flashinfer(version, spec):
    chosen = plan.choose(builds()[version], gpus.named("b200"), spec)
    if chosen.backend != "trtllm":
        return chosen.backend or "reference"
    calls = chosen.assessment.from_logits.calls
    return f"{chosen.routing}{f', {calls} calls' * (calls > 1)} ({PINS[version].levels[-1]})"


def _by_build(columns):
    rows = ([name, *(_on_flashinfer(name, spec) for spec in columns.values())] for name in builds())
    return table(["FlashInfer", *columns], *rows)


def support():
    by_model = _by_build({title: models.named(name) for name, (title, _) in COLUMNS.items()})
    qwen3 = models.named("qwen3-30b-a3b")
    by_format = _by_build(
        {
            title: dataclasses.replace(qwen3, format=format, static_scales=static)
            for title, (format, static) in FORMATS.items()
        }
    )
    parts = {
        "Models": by_model,
        "Formats, with Qwen3-30B's shape and router": by_format,
        "Engines": _by_engine(),
        "Families": _families(),
        "Families that are refused": _refused_families(),
    }
    return "\n".join(f"## {title}\n\n{part}" for title, part in parts.items())


def _by_engine():
    rows = [["Engine", "FlashInfer", "Without the plug-in", "With it, falls back", "Server ran on"]]
    named = "qwen3-30b-a3b", "qwen3-next-80b"
    # vLLM 0.11.2 takes FlashInfer's MoE only with this. It changes nothing for the others.
    settings = {"VLLM_USE_FLASHINFER_MOE_FP8": "1"}
    served = {}
    for name in named:
        architecture, layers = deployment.built_in(name)
        on_one_rank = Deployment(
            layers, "block", None, settings=settings, architecture=architecture
        )
        served[name] = models.named(name), on_one_rank
    for pinned in ENGINES:
        (each,) = engine.at(wheels.python_of(pinned))
        for version in pinned.builds:
            verdict = judge(each, Readiness(builds()[version], gpus.named("b200")), served)
            failing = [n for n in named if any(row.fails_without for row in verdict.rows[n])]
            without = ["serves", f"fails for {COLUMNS[(failing or named)[0]][0]}", "fails"]
            where = "a CPU, and Hopper" if version in pinned.hopper else "a CPU"
            fallbacks = ", ".join(verdict.fallbacks) or "nothing"
            rows.append([each.title, version, without[len(failing)], fallbacks, where])
    return (
        "For Qwen3 and Qwen3-Next on one B200, as [the command line](engines.md#before-you-start) "
        "forecasts it.\nEach server [ran](rig.md#engines) on a CPU that claims to be a B200, with "
        "and without the plug-in.\n\n" + table(*rows)
    )


def _families():
    """Those that the columns cannot tell apart share a row."""
    names = collections.defaultdict(list)
    for name, family in sorted(families.BUILT_IN.items()):
        names[_routing_of(family), _experts_of(family)].append(f"`{name}`")
    rows = ([", ".join(each), *cells] for cells, each in sorted(names.items()))
    return table(["`model_type`", "Routing", "Experts"], *rows)


def _routing_of(family):
    score = family.values.get(keys.SCORE, "softmax")
    if family.unless and family.unless[0] == keys.SCORE:
        score += f" or {family.unless[1]}"
    variant = family.unless[2] if family.unless else family
    traits = {
        "a bias": family.bias,
        "groups": "n_group" in variant.reads,
        "hash layers": family.hash_layers,
        "the weight on the input": family.values.get("moe_apply_router_weight_on_input"),
    }
    return _with(score, traits)


def _experts_of(family):
    traits = {"a limit": keys.LIMIT in family.reads, "biases": family.expert_biases}
    traits["SwiGLUStep in some layers"] = family.step_limits
    traits["a latent size"] = keys.LATENT in family.reads
    return _with(family.activation.__name__, traits)


def _with(name, traits):
    present = " and ".join(trait for trait, has in traits.items() if has)
    return f"{name}, with {present}" if present else name


def _refused_families():
    rows = (
        [f"`{name}`", "; ".join(lack.text for lack in lacks)]
        for name, lacks in families.UNSUPPORTED.items()
    )
    return table(["`model_type`", "Why"], *rows)


def _detection(defect):
    if defect.marker is None:
        everywhere = all(map(defect.present_in, builds().values()))
        return "assumed of every build" if everywhere else "source, indirectly"
    parts = dict.fromkeys(clue.part for clue in MARKERS.get(defect.marker, ()))
    return f"source: {', '.join(parts or ('per-tensor op', 'launcher'))}"


def defects():
    rows = [["Id", "Builds", "Trigger", "Symptom", "Remedy", "Detected by", "Evidence"]]
    for each in DEFECTS.values():
        name = f"[`{each.id}`]({each.link})" if each.link else f"`{each.id}`"
        cells = each.releases, each.trigger, each.symptom, each.remedy.text
        rows.append([name, *cells, _detection(each), each.evidence])
    return table(*rows)


def pages():
    """Yield each page's path, and its text with the generated part brought up to date."""
    for name, make in (("support", support), ("defects", defects)):
        path = ROOT / "docs" / f"{name}.md"
        head, marker, _ = re.split(r"(<!-- .*docs.generate.* -->\n)", path.read_text())
        yield path, f"{head}{marker}\n{make()}"
    headings = {name: heading for name, (_, heading) in COLUMNS.items()}
    yield ROOT / "docs" / "builds.svg", picture.svg(builds(), headings)


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
