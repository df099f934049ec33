"""A trained model through transformers and fi_compat, beside a plain PyTorch emulation of FP8.

python -m tests.integrations.granite [VERSION] (downloads 2.7 GB; uses a GPU if there is one)

With a FlashInfer version it runs on a CPU, through that release at the rig's python level.

Exits 1 if the answer makes no sense, or if our KL divergence from the unquantised model is more
than 1.25 times that of the emulation which rounds where our backend does.
"""

import functools
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import fi_compat as fc
from fi_compat.integrations import transformers as integration
from tests.rig import seams
from tests.support import oracle

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[2]
TEXTS = ("LICENSE", "README.md", "docs/api.md", "docs/rig.md", "src/fi_compat/layer/call.py")
LENGTH, BOUND = 512, 1.25
QUESTION, ANSWER = "What is the capital of France, and which river runs through it?", "Paris Seine"
# What each backend rounds beside the weights: the GEMMs' input, and the first GEMM's output.
ROUNDING = {"reference": (False, False), "triton": (True, False), "trtllm": (True, True)}


def rounded(matrix, rows):
    """Round to FP8 and back, with a scale for each tile of rows x 128."""
    tiles = matrix.float().reshape(len(matrix) // rows, rows, -1, 128)
    scales = tiles.abs().amax((1, 3), keepdim=True).clamp_min(1e-30) / 448
    return ((tiles / scales).to(oracle.FP8).float() * scales).view(matrix.shape)


def emulated(experts, x, ids, weights, rounds):
    by_row = functools.partial(rounded, rows=1)
    entering, leaving = (by_row if each else torch.Tensor.float for each in rounds)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        first = entering(x[tokens]) @ rounded(experts.gate_up_proj[expert], 128).T
        gate, up = leaving(first).chunk(2, 1)
        result = entering(gate * gate.sigmoid() * up) @ rounded(experts.down_proj[expert], 128).T
        total.index_add_(0, tokens, result * weights[tokens, places, None])
    return total.to(x.dtype)


@torch.no_grad()
def main(version=None):
    on_gpu = torch.cuda.is_available() and not version
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    load = functools.partial(
        AutoModelForCausalLM.from_pretrained, MODEL, dtype=dtype, device_map=device
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer((ROOT / name).read_text()).input_ids[:LENGTH] for name in TEXTS]
    tokens = torch.tensor(texts, device=device)

    def predictions(model):
        # A text at a time: the rig's model does not compute long batches.
        logits = [model(text[None], use_cache=False).logits[0] for text in tokens]
        return torch.cat(logits).float().log_softmax(-1)

    def divergence(model):
        return torch.nn.functional.kl_div(
            predictions(model), exact, reduction="batchmean", log_target=True
        ).item()

    model = load(experts_implementation="eager")
    exact = predictions(model)
    if version:
        seams.install(version, "python")
    weights = fc.BlockFp8Weights.quantize(
        *model.model.layers[0].block_sparse_moe.experts.parameters()
    )
    backend = fc.prepare(weights, fc.Router(model.config.num_experts_per_tok)).plan.backend
    emulation = functools.partial(emulated, rounds=ROUNDING[backend])
    ALL_EXPERTS_FUNCTIONS.register("emulation", emulation)
    model.set_experts_implementation("emulation")
    theirs = divergence(model)
    del model, weights

    integration.register(backend=backend)
    model = load(experts_implementation="fi_compat")
    ours, layers = divergence(model), len(integration.plans(model))
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt.to(device), max_new_tokens=40, do_sample=False)
    answer = tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    print(f"{QUESTION}\n{answer}\n\nKL from the unquantised model, over {tokens.numel()} tokens:")
    print(f"  {ours:.4f} fi_compat, {layers} layers on {backend}")
    print(
        f"  {theirs:.4f} emulation that rounds as it does; ours is {ours / theirs:.2f} times that"
    )
    passed = (
        layers == model.config.num_hidden_layers
        and all(word in answer for word in ANSWER.split())
        and ours <= BOUND * theirs
    )
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
