"""A trained model, with its experts in block FP8, answers a question through `vllm serve`."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import fi_compat as fc
from tests.engines import vllm_servers
from tests.integrations.granite import MODEL
from tests.rig.releases import cached


def _quantise(folder):
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    for path in (*source.glob("*.json"), *source.glob("*.txt")):
        shutil.copyfile(path, folder / path.name)
    tensors = load_file(source / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    experts = {}
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}.block_sparse_moe"
        matrices = (tensors.pop(f"{block}.{each}_linear.weight") for each in ("input", "output"))
        weights = fc.BlockFp8Weights.quantize(*matrices)
        for suffix, gate_up, down in (
            ("weight", weights.gate_up, weights.down),
            ("weight_scale_inv", weights.gate_up_scale, weights.down_scale),
        ):
            for name, stack in zip(
                ("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True
            ):
                for expert, tensor in enumerate(stack):
                    experts[f"{block}.experts.{expert}.{name}_proj.{suffix}"] = tensor.clone()
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": [n.removesuffix(".weight") for n, t in tensors.items() if t.ndim == 2],
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | experts, folder / "model.safetensors")


@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
@pytest.mark.parametrize("mode", ["rebind", "backend"])
def test_granite_answers(request, mode, engine, environment, tmp_path):
    if not request.config.getoption("--trained"):
        pytest.skip("needs --trained")
    for path in cached("granite-fp8", _quantise).iterdir():
        (tmp_path / path.name).symlink_to(path)
    options = ("--moe-backend", "fi_compat") * (mode == "backend")
    options += "--max-model-len", "128"  # Its chat template alone takes over 60 tokens.
    question = [{"role": "user", "content": "What is 12 times 12?"}]
    environment["FI_COMPAT_PLUGIN"] = mode
    with vllm_servers.running(engine, environment, tmp_path, *options) as server:
        server.wait_until_healthy()
        body = {"messages": question, "temperature": 0, "max_tokens": 14}
        (choice,) = server.ask("/v1/chat/completions", body)["choices"]
        assert "block FP8, 32 experts, top-8: trtllm" in server.log
    print(choice["message"]["content"])
    assert "144" in choice["message"]["content"]
