"""What a server's answers, its log and the command line's forecast are held to."""

import json
import re
import subprocess
import sys

import torch

from tests.engines import models, wheels
from tests.rig.releases import release

# Rounding alone leaves up to about 0.1.
_MOST_MEAN_GAP = 0.3


def blocks_are_right(model, blocks):
    """`blocks` has each MoE block's input, logits and output, side by side and by token."""
    limits = (0.16, 0.25) if model.format == "nvfp4" else (0.08, 0.15)
    assert len(blocks) == model.layers
    verdicts = []
    for layer, rows in enumerate(blocks):
        parts = rows.split([model.hidden, model.count, model.hidden], 1)
        overall, row, judged = model.errors(layer, *parts)
        print(f"block {layer}: error {overall:.3f}, worst of {judged} rows {row:.3f}")
        assert judged > len(rows) // 2
        verdicts.append(overall <= limits[0] and row <= limits[1])
    return all(verdicts)


def answers_are_right(model, prompts, answers):
    """Each answer is its new tokens and their logprobs. transformers computes those in fp32."""
    reference = _in_transformers(model)
    gap = _mean_gap(reference, prompts, answers)
    first = reference.model.layers[0]
    mixer = first.linear_attn.out_proj if hasattr(first, "linear_attn") else first.self_attn.o_proj
    mixer.register_forward_hook(lambda module, given, result: -result)
    control = _mean_gap(reference, prompts, answers)
    print(f"the logprobs are {gap:.3f} from transformers', and {control:.3f} from a wrong model's")
    assert control > gap, "the answers say nothing of the first layer's attention or GDN"
    return gap <= _MOST_MEAN_GAP


def _mean_gap(reference, prompts, answers):
    gaps = []
    for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        expected = logits[0, -len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
        gaps.append((expected - torch.tensor(logprobs)).abs())
    return float(torch.cat(gaps).mean())


def _in_transformers(model):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = models.config_of(model) | {"torch_dtype": "float32"}
    made = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config), experts_implementation="eager"
    )
    state = {name: each.bfloat16() for name, each in models.plain_tensors(model).items()}
    for layer in range(model.layers):
        for name, stored in zip(("gate_up", "down"), model.experts(layer).dense, strict=True):
            matrices = torch.stack([stored[expert] for expert in range(model.count)])
            state[f"model.layers.{layer}.mlp.experts.{name}_proj"] = matrices
    made.load_state_dict(state)
    return made.eval()


def fallbacks_in(log):
    """The parts that the worker's one summary lists."""
    (listed,) = re.findall(r"  Fallbacks  (.*)", log)
    return set() if listed == "none" else {each.split(":")[0] for each in listed.split("; ")}


def forecast(engine, version, folder, variables, *more):
    """Ask the command line about the model in `folder`. Return its verdict, and rows by part."""
    options = "--engine", wheels.python_of(engine), "--flashinfer", release(version)
    options += "--gpu", variables["RIG_GPU"], "--model", folder, *more
    done = subprocess.run(
        [sys.executable, "-m", "fi_compat", "report", "--json", *options],
        env=variables,
        capture_output=True,
        text=True,
    )
    print(done.stderr)
    (verdict,) = json.loads(done.stdout)["engines"]
    (model,) = verdict["models"]
    print(*model["parts"], sep="\n")
    return verdict, {row["part"]: row for row in model["parts"]}
