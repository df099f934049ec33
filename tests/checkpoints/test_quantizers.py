"""Checkpoints written by the real quantisers. Each is skipped unless its package is installed:

pip install compressed-tensors nvidia-modelopt
"""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import fi_compat as fc
from tests.support import dense, oracle, problems, tiny_models


def assert_close_to(original, folder, format, static):
    described = fc.describe_model(folder)
    assert (described.format, described.static_scales) == (format, static)
    weights, _, _ = fc.load_layer(folder, 1)
    assert type(weights) is dense.KINDS[format]
    assert (getattr(weights, "input_scale", None) is not None) == static
    for got, expected in zip(dense.matrices(weights), original, strict=True):
        assert oracle.relative_errors(got, expected)[1] < (0.16 if format == "nvfp4" else 0.05)
    return weights


def uneven(model):
    """Return layer 1's experts, after making sure that no two scales are alike."""
    experts = tiny_models.blocks(model)[1].experts
    turned = "Llama4" in type(experts).__name__
    found = [each.data.mT if turned else each.data for each in experts.parameters()]
    for matrices in found:
        matrices *= 1 + 3 * torch.rand(*matrices.shape[:2], 1, generator=problems.generator(0))
    found[0][:, : tiny_models.INNER] /= 2
    return [each.float() for each in found]


@pytest.mark.parametrize(
    ("preset", "format", "static"),
    [
        ("FP8", "per-tensor", True),
        ("FP8_DYNAMIC", "per-channel", False),
        ("FP8_BLOCK", "block", False),
        ("MXFP8", "mxfp8", False),
        ("NVFP4", "nvfp4", True),
        ("NVFP4A16", "nvfp4", False),
    ],
)
def test_compressed_tensors(preset, format, static, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny_models.build("qwen3_moe")
    original = uneven(model)
    model.save_pretrained(tmp_path)
    tensors, tree = load_file(tmp_path / "model.safetensors"), torch.nn.Module()
    for name in [name for name in tensors if "layers.1.mlp.experts." in name]:
        *path, leaf, _ = name.split(".")
        node = tree
        for step in path:
            node = node._modules.setdefault(step, torch.nn.Module())
        node.add_module(leaf, torch.nn.Linear(*tensors[name].shape[::-1], bias=False))
        getattr(node, leaf).weight.data = tensors.pop(name)

    scheme = library.quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    library.quantization.apply_quantization_config(tree, scheme)
    for linear in (each for each in tree.modules() if isinstance(each, torch.nn.Linear)):
        weight, whole = linear.weight.data.float(), None
        if format == "nvfp4":
            whole = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        if hasattr(linear, "input_global_scale"):
            linear.input_global_scale.data = generate_gparam(torch.tensor(0.0), torch.tensor(7.0))
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(7 / 448)
        down, across = (*linear.weight_scale.shape, 1)[:2]
        tiles = weight.view(down, len(weight) // down, across, -1)
        extremes, arguments = (tiles.amin((1, 3)), tiles.amax((1, 3))), linear.quantization_scheme
        scale, _ = calculate_qparams(*extremes, arguments.weights, whole)
        linear.weight_scale.data.copy_(scale.view(linear.weight_scale.shape))
    compressor = library.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    compressor.update_config(tmp_path)
    save_file(tensors | tree.state_dict(), tmp_path / "model.safetensors")

    weights = assert_close_to(original, tmp_path, format, static)
    if static:
        largest = weights.input_scale * 448 * (6 if format == "nvfp4" else 1)
        assert largest.tolist() == pytest.approx([7] * tiny_models.EXPERTS)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize(
    ("recipe", "format", "static"),
    [
        ("FP8_DEFAULT_CFG", "per-tensor", True),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "per-channel", False),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "block", False),
        ("MXFP8_DEFAULT_CFG", "mxfp8", False),
        ("NVFP4_DEFAULT_CFG", "nvfp4", True),
    ],
)
def test_modelopt(model_type, recipe, format, static, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = tiny_models.build(model_type)
    model.config.architectures = [type(model).__name__]
    original = uneven(model)
    tokens = torch.arange(128).view(4, 32) * 7 % 31
    quantization.quantize(model, copy.deepcopy(getattr(quantization, recipe)), lambda m: m(tokens))
    export_hf_checkpoint(model, export_dir=tmp_path)
    if model_type == "llama4_text" and format in ("block", "mxfp8"):
        # Its scales do not follow the transposed values: read as they lie, they give wrong weights.
        with pytest.raises(fc.FiCompatError, match="gate_up_proj_weight_scale has shape"):
            fc.load_layer(tmp_path, 1)
    else:
        assert_close_to(original, tmp_path, format, static)
