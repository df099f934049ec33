"""Calls FlashInfer directly, as a careful user without fi_compat would, and says what came of it.

python -m tests.rig.direct VERSION LEVEL NAME... prints one line of JSON per trigger.
"""

import inspect
import json
import re
import subprocess
import sys

import torch
from packaging.version import Version

from tests.rig.matrix import ROOT
from tests.rig.triggers import TRIGGERS
from tests.support import oracle
from tests.support.flashinfer_calls import finalized

_PREFIX = "outcome: "


def call_directly(call, version, mind_activation_type=True):
    """Meet every demand that this build makes with an error message, and no others."""
    import flashinfer.fused_moe

    function, arguments = getattr(flashinfer.fused_moe, call.name), dict(call.arguments)
    deepseek = arguments["routing_method_type"] == 2
    if "fp4" in call.name:  # It demands nothing of softmax routing.
        tile = "tile_tokens_dim" in inspect.signature(function).parameters
        return function(**arguments | ({"tile_tokens_dim": None} if tile else {}))
    if version == "0.4.1":
        groups = 0 if arguments["top_k"] == 1 else 1
        arguments |= {name: groups for name in ("n_group", "topk_group") if not arguments[name]}
    if "routing_logits" in arguments and Version(version) < Version("0.6.8"):
        fp32 = (deepseek or version == "0.4.1") and not arguments.get("use_routing_scales_on_input")
        arguments["routing_logits"] = arguments["routing_logits"].to(
            torch.float32 if fp32 else torch.bfloat16
        )
    if mind_activation_type and "activation_type" in inspect.signature(function).parameters:
        arguments["activation_type"] = flashinfer.fused_moe.core.ActivationType.Swiglu
    return function(**arguments)


def judge(call, run, computes=True):
    """Return ok, wrong, raises or, where nothing is computed, accepted; and the details."""
    try:
        result = run()
    except Exception as error:  # noqa: BLE001
        return "raises", f"{type(error).__name__}: {' '.join(str(error).split())}"
    if not computes:
        return "accepted", ""
    if call.arguments.get("do_finalize") is False:
        result = finalized(*result)
    elif isinstance(result, list):
        (result,) = result
    replay = call.arguments.get("routing_replay_out")
    if replay is not None and not torch.equal(replay.long().sort().values, call.ids.sort().values):
        return "wrong", "routing_replay_out does not hold the choice"
    result = call.arguments.get("output", result)
    overall, row = oracle.relative_errors(result, call.expected)
    verdict = "ok" if oracle.is_right(result, call.expected) else "wrong"
    return verdict, f"{overall:.2g} overall, {row:.2g} in the worst row"


def outcome(rig, name):
    trigger = TRIGGERS[name]
    call = trigger.make(rig.device)
    careful = trigger.defect != "activation-type-needs-enum"
    return judge(call, lambda: call_directly(call, rig.version, careful), rig.computes)


def outcomes_in_children(version, level, names):
    """A GPU fault ends its process, so run the triggers in a child, and go on in another."""
    found = {}
    while left := [name for name in names if name not in found]:
        command = [sys.executable, "-m", "tests.rig.direct", version, level, *left]
        child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        lines = [line for line in child.stdout.splitlines() if line.startswith(_PREFIX)]
        assert lines, child.stderr[-3000:]
        for line in lines:  # Each trigger is announced as a fault, then corrected if it ends.
            found |= json.loads(line.removeprefix(_PREFIX))
    return found


def _main(version, level, *names):
    from tests.rig import seams

    rig = seams.install(version, level)
    for name in names:
        print(f"\n{_PREFIX}{json.dumps({name: ['fault', '']})}", flush=True)
        verdict, detail = outcome(rig, name)
        result = verdict, re.sub(r"/\S*/", "", detail)[-160:]  # Without this machine's paths.
        if rig.device == "cuda":
            torch.cuda.synchronize()
        print(f"\n{_PREFIX}{json.dumps({name: result})}", flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
