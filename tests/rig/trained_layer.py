"""One trained layer and its real input, taken from a public model into the rig's cache.

python -m tests.rig.trained_layer (needs transformers, and downloads 2.7 GB)
"""

import torch

import fi_compat as fc
from tests.rig.releases import CACHE

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PATH = CACHE / "trained_layer.pt"
LAYER, SLICE = 12, 128
TEXT = (
    "The river rose through the night, and by morning the lower road was under water. Nobody in "
    "the village was surprised: it had happened in eleven of the last twenty springs. The baker "
    "moved his flour upstairs, the school opened an hour late, and the engineer from the county "
    "arrived at 9:40 with a gauge and a spreadsheet.\n\n"
    "def peak(levels):\n    return max(levels) - sum(levels) / len(levels)\n\n"
    "Le niveau a baissé vers midi. Am Abend war die Straße wieder frei."
)


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    block, seen = model.model.layers[LAYER].block_sparse_moe, []
    block.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
        gate, up = block.experts.gate_up_proj.chunk(2, 1)
        weights = fc.BlockFp8Weights.quantize(
            torch.cat([gate[:, :SLICE], up[:, :SLICE]], 1), block.experts.down_proj[..., :SLICE]
        )
        logits = seen[0] @ block.router.weight.T
    tensors = weights.gate_up, weights.gate_up_scale, weights.down, weights.down_scale
    torch.save({"weights": tensors, "x": seen[0], "logits": logits}, PATH)


if __name__ == "__main__":
    main()
