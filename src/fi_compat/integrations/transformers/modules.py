"""Reads transformers' experts modules, and refuses those that compute something else."""

import math

import torch
from torch import Tensor, nn

from fi_compat import checks
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.transformers import expert_parallel
from fi_compat.models.description import default_format
from fi_compat.numerics import activations, fp8
from fi_compat.spec import BLOCK, Format
from fi_compat.spec.activations import Activation, GeGLU, SwiGLU, SwiGLUStep, terms_of
from fi_compat.spec.formats import MX_GROUP
from fi_compat.weights import KINDS, BlockFp8Weights, Mxfp8Weights, PerTensorFp8Weights, Weights

MATRICES = ("gate_up_proj", "down_proj")
NAMES = {
    "gate_up_proj": "gate_up",
    "down_proj": "down",
    "gate_up_proj_scale_inv": "gate_up_scale",
    "down_proj_scale_inv": "down_scale",
    "gate_up_proj_activation_scale": "input_scale",
    "down_proj_activation_scale": "down_input_scale",
}
"""Every tensor that such a module may have, with our name for it."""
_FLAGS = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
    "_is_fsdp_managed_module": False,
}


def dispatches(module: nn.Module) -> bool:
    """Is this a module whose forward follows `experts_implementation`?"""
    return hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")


def setting(module: nn.Module, key: str) -> object:
    return getattr(getattr(module, "config", None), key, None)


def asks_for(module: nn.Module, implementation: str) -> bool:
    return setting(module, "_experts_implementation") == implementation


def check(module: nn.Module, name: str) -> None:
    if reason := _objection(module):
        raise UnsupportedError(
            f"fi_compat cannot run {name}: {reason}. Use another experts_implementation."
        )
    if _lost_scales(module.get_parameter("down_proj")[0]):
        raise UnsupportedError(
            f"{name} holds FP8 values without their scales, as transformers leaves fused FP8 "
            "experts when it dequantises them. Load on an FP8 GPU, or use fi_compat.load_layer."
        )


def _lost_scales(matrix: Tensor) -> bool:
    """No trained weights fill FP8's range and also lie exactly on its values."""
    if matrix.dtype == fp8.DTYPE or matrix.abs().max() < fp8.LARGEST / 2:
        return False
    return torch.equal(matrix.to(fp8.DTYPE).to(matrix.dtype), matrix)


def _objection(module: nn.Module) -> str | None:
    for flag, expected in _FLAGS.items():
        if getattr(module, flag, expected) != expected:
            return f"its {flag} is {not expected}, which is not supported"
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    if unknown := sorted(tensors.keys() - NAMES.keys()):
        return f"it has {unknown[0]}, which would be left out of the result"
    for name in MATRICES:
        tensor = tensors.get(name)
        if tensor is None:
            return f"it has no {name}"
        if tensor.is_meta or getattr(getattr(module, "_hf_hook", None), "offload", False):
            return f"{name} is offloaded or not loaded, and the experts must stay on their device"
        if not isinstance(tensor, nn.Parameter):  # As in the forward of a sharded module.
            return "sharded experts must be given experts_implementation in from_pretrained"
        if type(tensor) is not nn.Parameter and not expert_parallel.of(module):
            return f"{name} is a {type(tensor).__name__}, and is not simply sharded by expert"
        if tensor.dtype not in (*checks.FLOATS, fp8.DTYPE):
            return f"{name} has dtype {tensor.dtype}; expected floats or {fp8.DTYPE}"
        if (tensor.dtype == fp8.DTYPE) != (f"{name}_scale_inv" in tensors):
            return (
                f"{name} is {tensor.dtype}; expected FP8 with {name}_scale_inv, or floats without"
            )
    block = _block(module)
    if tensors["down_proj"].dtype == fp8.DTYPE and block not in (
        (),
        (BLOCK, BLOCK),
        (1, MX_GROUP),
    ):
        return f"its weight_block_size is {list(block)}; expected [128, 128], [1, 32] or none"
    if _activation(module) is None:
        name = type(getattr(module, "act_fn", None)).__name__
        return f"its activation ({name}, with any clamp or cap) is not SwiGLU, SwiGLUStep or GeGLU"
    return None


def _activation(module: nn.Module) -> Activation | None:
    """Try each that the module's attributes suggest: their names alone prove nothing."""
    sizes = torch.tensor([-3e4, -3.0, -0.5, 1.0, 2.5, 3e4], dtype=torch.float32, device="cpu")
    width = module.get_parameter("down_proj").shape[2]
    gate_up = torch.cat([*torch.cartesian_prod(sizes, sizes).T[..., None].expand(2, -1, width)], 1)
    got = getattr(module, "_apply_gate")(gate_up).float()  # noqa: B009

    def attribute(name: str) -> float | None:
        value = getattr(module, name, None) or getattr(module, f"swiglu_{name}", None)
        return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None

    limit = attribute("limit")
    tried: list[Activation] = [SwiGLU(), GeGLU()]
    tried += (SwiGLU(attribute("alpha") or 1.0, beta, limit) for beta in (0.0, 1.0))
    tried += [SwiGLUStep(limit)] if limit else []
    misses = {}
    for each in tried:
        expected = activations.apply(type(each), gate_up, **terms_of(each))
        if got.shape == expected.shape and torch.allclose(got, expected, 1e-4, 1e-6):
            misses[each] = float((got - expected).abs().max())
    # Under a high limit, the caps before and after SiLU are both within the tolerance.
    return min(misses, key=misses.__getitem__, default=None)


def _block(module: nn.Module) -> tuple[int, ...]:
    return tuple(getattr(module, "block_size", None) or ())


def weights_of(module: nn.Module, format: Format | None) -> Weights:
    """Share the memory of FP8 experts, or quantise float ones to `format`."""
    gate_up, down = (expert_parallel.local(module, name) for name in MATRICES)
    activation = _activation(module)
    assert activation is not None
    if down.dtype != fp8.DTYPE:
        kind = KINDS[format or default_format(*down.shape[1:])]
        quantized: Weights = getattr(kind, "quantize")(gate_up, down, activation=activation)  # noqa: B009
        return quantized

    first, second = (expert_parallel.local(module, f"{name}_scale_inv") for name in MATRICES)
    if _block(module) == (1, MX_GROUP):
        return Mxfp8Weights(gate_up, first, down, second, activation=activation)
    if _block(module):
        first, second = as_float(first), as_float(second)
        return BlockFp8Weights(gate_up, first, down, second, activation=activation)
    static = {}
    if getattr(module, "activation_scheme", None) == "static":
        for key, name in zip(("input_scale", "down_input_scale"), MATRICES, strict=True):
            static[key] = expert_parallel.local(module, f"{name}_activation_scale")
    return PerTensorFp8Weights(
        gate_up,
        as_float(first),
        down,
        as_float(second),
        input_scale=static.get("input_scale"),
        down_input_scale=static.get("down_input_scale"),
        activation=activation,
    )


def as_float(scale: Tensor) -> Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
