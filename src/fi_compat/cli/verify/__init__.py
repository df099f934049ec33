"""`fi-compat verify`: the acceptance run, on this machine's GPU and the installed FlashInfer."""

import argparse
import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fi_compat import __version__, models
from fi_compat.cli import builds, document, flags, lineup
from fi_compat.cli.document import Facts, Grid, Part, Section, Sentence, by_model
from fi_compat.cli.text import show
from fi_compat.cli.verify import rows
from fi_compat.cli.verify.messages import DIRECT, DROP_IN, Machine, Model
from fi_compat.cli.verify.rows import VERIFIED, Row
from fi_compat.cli.verify.supervisor import Supervisor
from fi_compat.errors import InputError, unknown_name
from fi_compat.spec.layer import LARGEST_SIZE, MOST_RANKS
from fi_compat.spec.sharding import Ranks

SCHEMA = 1
_REQUIREMENTS = *VERIFIED, "native"


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "verify",
        help="compare each usable backend with the reference, on this machine's GPU",
        description="Run one layer of each model on each usable backend and through the drop-in "
        "functions, and compare it with the reference. Exits 1 if any row is wrong, if a backend "
        "fails or crashes, or if none could run.",
    )
    flags.add_models(parser, "all of those names")
    parser.add_argument(
        "--checkpoint", metavar="PATH", help="a folder or a hub id whose own weights are used"
    )
    parser.add_argument(
        "--layer", metavar="N", type=int, help="of a checkpoint (default: its first MoE layer)"
    )
    parser.add_argument(
        "--direct", action="store_true", help="add what the plain FlashInfer call gives"
    )
    parser.add_argument(
        "--autotune",
        action="store_true",
        help="run FlashInfer's autotuner on each layer first, and check the kernels that it picks",
    )
    parser.add_argument(
        "--require",
        metavar="BACKEND",
        help="trtllm, native or triton must be among those that ran (default: trtllm on Blackwell)",
    )
    parser.add_argument(
        "--tokens",
        metavar="N",
        type=flags.up_to(LARGEST_SIZE),
        nargs="+",
        default=[1, 64, 1024],
        help="the batch sizes to check and time (default: 1 64 1024)",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=flags.up_to(LARGEST_SIZE),
        default=1800,
        help="for any one step, compilation included (default: 1800)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.require not in (None, *_REQUIREMENTS):
        raise unknown_name("requirement", options.require, _REQUIREMENTS)
    chosen, tokens = _models(options), tuple(dict.fromkeys(options.tokens))
    lineup.shares(options, {model.name: model.spec for model in chosen})
    tp, ep = options.tp, options.ep
    if tp * ep > MOST_RANKS:
        raise InputError(f"--tp {tp} --ep {ep} is over the limit of {MOST_RANKS} ranks in all.")
    ranks = [Ranks(t, tp, e, ep) for e in range(ep) for t in range(tp)]
    with contextlib.closing(Supervisor(options.timeout)) as supervisor:
        machine = supervisor.start()
        found = rows.gather(
            supervisor, chosen, ranks, tokens, options.direct, options.autotune, options.require
        )

    by_name = {model.name: [row for row in found if row.model == model] for model in chosen}
    texts = {name: [*_failures(machine, own, options.require)] for name, own in by_name.items()}
    failures = ["the FlashInfer installation is broken"] * (machine.build.status == "broken")
    failures += by_model("", texts).items
    if options.json:
        show(json.dumps(_as_json(options, machine, by_name, failures), indent=2))
    else:
        show(document.as_text(_parts(options, machine, by_name, tokens, failures)))
    return int(bool(failures))


def _models(options: argparse.Namespace) -> list[Model]:
    """A folder that has its weights is a checkpoint, whichever flag names it."""
    found = {}
    names = options.model or (models.MODELS if options.checkpoint is None else ())
    specs = {name: spec for text in names for name, spec in models.resolve(text).items()}
    if options.checkpoint is not None:
        specs[options.checkpoint] = models.for_command_line(options.checkpoint).specs()[0]
    for name, spec in specs.items():
        is_local = name not in models.MODELS and any(Path(name).expanduser().glob("*.safetensors"))
        has_weights = is_local or name == options.checkpoint
        found[name] = Model(name, spec, _layer(name, options.layer) if has_weights else None)
    if options.layer is not None and all(model.layer is None for model in found.values()):
        raise InputError("--layer is given, but no checkpoint is. Name one with --checkpoint.")
    return [*found.values()]


def _layer(checkpoint: str, asked: int | None) -> int:
    model = models.describe_model(checkpoint)
    if asked in model.hash_layers:
        raise InputError(
            f"--layer is {asked}, which chooses its experts by token id, and verify makes up "
            "logits. Its experts are like those of any later layer: give one of those."
        )
    layers = [each for each in model.moe_layers if each not in model.hash_layers]
    if not layers or asked not in (None, *layers):
        known = ", ".join(map(str, layers)) or "none; check num_hidden_layers"
        raise InputError(f"{checkpoint} has no such MoE layer. Its MoE layers are: {known}.")
    return layers[0] if asked is None else asked


def _failures(machine: Machine, own: Sequence[Row], required: str | None) -> Iterator[str]:
    tried = [row for row in own if row.backend != DIRECT and row.verdict != "unusable"]
    if all(row.backend == DROP_IN for row in tried):
        yield "only the reference can run here, so nothing was verified"
        return
    yield from (f"{row.way}: {row.verdict}" for row in tried if row.verdict != "ok")
    ran = {name for row in tried for name in (row.backend, row.routing)}
    if required is not None and required not in ran:
        yield f"{required} is required, and could not run"
    expected = {name for name, each in VERIFIED.items() if each.is_meant_for(machine.gpu)}
    if required is None and expected - ran:
        yield "FlashInfer could not run, though this is its GPU; --require triton accepts that"


def _as_json(
    options: argparse.Namespace,
    machine: Machine,
    by_name: dict[str, list[Row]],
    failures: Sequence[str],
) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "fi_compat": __version__,
        "build": builds.identity_json(machine.build),
        "gpu": builds.gpu_json(machine.gpu),
        "tp": options.tp,
        "ep": options.ep,
        "autotune": options.autotune,
        "passed": not failures,
        "failures": failures,
        "models": [
            {
                "name": name,
                "format": own[0].model.spec.format.name,
                "layer": own[0].model.layer,
                "rows": [row.to_dict() for row in own if row.backend != DROP_IN],
                "drop_in": next(row.to_dict() for row in own if row.backend == DROP_IN),
            }
            for name, own in by_name.items()
        ],
    }


def _parts(
    options: argparse.Namespace,
    machine: Machine,
    by_name: dict[str, list[Row]],
    tokens: Sequence[int],
    failures: Sequence[str],
) -> Iterator[Part]:
    layers = {name: own[0].model.layer for name, own in by_name.items()}
    weights = ("random" if at is None else f"layer {at} of {name}" for name, at in layers.items())
    yield Facts(
        [
            ("FlashInfer", builds.build_text(machine.build)),
            ("GPU", builds.gpu_text(machine.gpu)),
            ("Weights", ", ".join(dict.fromkeys(weights))),
            *flags.facts(options),
            *[("Tuning", "FlashInfer's autotuner ran first")] * options.autotune,
            *(("Problem", problem) for problem in machine.build.problems),
        ]
    )
    tried = [row for own in by_name.values() for row in own if row.verdict != "unusable"]
    if tried:
        heading = "Model", "Backend", "Error", "Worst row", *(f"ms at {n}" for n in tokens)
        shown = (each for row in tried for each in (row, *row.by_defect.values()))
        yield Grid([(*heading, "Verdict"), *(_cells(row, tokens) for row in shown)])

    def section(title: str, unusable: bool) -> Section:
        texts = {
            name: [
                f"{row.way}: {text}"
                for row in own
                if (row.verdict == "unusable") == unusable
                for text in row.findings()
            ]
            for name, own in by_name.items()
        }
        return by_model(title, texts)

    yield section("Findings", unusable=False)
    yield section("Not run", unusable=True)
    caveats = {name: {t: 1 for row in own for t in row.caveats} for name, own in by_name.items()}
    yield by_model("Caveats, which a pass does not rule out", caveats)
    if failures:
        yield Sentence(f"FAILED: {'; '.join(failures)}.")
    else:
        ways = {row.way: VERIFIED.get(row.backend) for row in tried if row.backend != DIRECT}
        in_flashinfer = any(each and each.calls_flashinfer for each in ways.values())
        alone = "" if in_flashinfer else " FlashInfer did not run."
        yield Sentence(f"PASSED on {', '.join(ways)}.{alone}")


def _cells(row: Row, tokens: Sequence[int]) -> list[str]:
    errors = [f"{each:.3f}" if math.isfinite(each) else "NaN" for each in row.errors() or ()]
    times = [f"{1e3 * seconds:.3f}" if seconds else "-" for seconds in map(row.time, tokens)]
    return [row.model.name, row.way, *(errors or "--"), *times, row.verdict]
