"""Runs the Python of vLLM's CUDA wheel on a CPU: its compiled operations, written in PyTorch."""

import os
import sys
from unittest.mock import MagicMock

import torch
import wrapt

from tests.engines import machine
from tests.support import microscales

_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",
}


def install():
    os.environ.update(_ENVIRONMENT)
    sys.meta_path.append(machine.Unused("numba"))
    torch.accelerator.current_device_index = lambda: "cpu"
    torch._C._cpu._is_amx_tile_supported = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.per_token_group_fp8_quant = quantize_groups
    torch.ops._C.static_scaled_fp8_quant = quantize_static
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    attention = {
        "cpu_attn_get_scheduler_metadata": lambda *args, **kwargs: None,
        "cpu_attn_reshape_and_cache": _remember,
        "cpu_attention_with_kv_cache": _attend,
    }
    on_cpu = lambda: "vllm.platforms.cpu.CpuPlatform"  # noqa: E731
    _patch("vllm.platforms", lambda module: module.builtin_platform_plugins.update(cpu=on_cpu))
    _replace("vllm.utils.ompmultiprocessing", OMPProcessManager=MagicMock())
    _replace("vllm._cpu_ops", **attention)
    _replace("vllm._custom_ops", **attention, scaled_fp4_quant=_quantize_fp4)
    _replace("vllm.model_executor.layers.utils", check_cpu_sgl_kernel=lambda *args: False)
    _replace("flashinfer", nvfp4_block_scale_interleave=_swizzled)
    machine.claim_blackwell("quantization.utils.fp8_utils", "quantization.utils.flashinfer_utils")
    if os.environ["FI_COMPAT_PLUGIN"] != "backend":  # There vLLM routes, with its router for CPUs.
        machine.claim_blackwell("fused_moe.router.router_factory")


def _patch(name, change):
    wrapt.register_post_import_hook(change, name)


def _replace(name, **functions):
    _patch(name, lambda module: vars(module).update(functions))


def quantize_groups(x, values, scales, size, least, lowest, highest, *layout):
    groups = x.float().reshape(*x.shape[:-1], -1, size)
    steps = groups.abs().amax(-1, keepdim=True).clamp_min(least) / highest
    values.copy_((groups / steps).clamp(lowest, highest).view(x.shape))
    scales.copy_(steps[..., 0])


def quantize_static(values, x, scale, *group):
    values.copy_((x.float() / scale).clamp(-448, 448))


def _quantize_fp4(x, factor, is_sf_swizzled_layout=True, **options):
    assert not is_sf_swizzled_layout
    return microscales.encoded(x.float() * factor.flatten()[0], "nvfp4")


def _swizzled(scales):
    return scales.flatten()[microscales.swizzled_places(*scales.shape).flatten().argsort()]


def _map_slots(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff())
    positions = positions[: len(requests)]
    blocks = block_table[requests, positions // block_size]
    slots[: len(requests)] = blocks * block_size + positions % block_size


def _remember(key, value, key_cache, value_cache, slots, *args, **kwargs):
    """The caches are [blocks, heads, tokens in a block, head size]."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[tokens], value[tokens]


def _attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    starts = query_start_loc.tolist()
    for blocks, length, start, stop in zip(block_table, seq_lens, starts, starts[1:], strict=False):
        past = torch.arange(length)
        where = blocks[past // key_cache.shape[2]].long(), slice(None), past % key_cache.shape[2]
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float(), key_cache[where].float())
        scores.masked_fill_(past > past[start - stop :, None], -torch.inf)
        weights = (scale * scores).softmax(-1)
        output[start:stop] = torch.einsum("hqk,khd->qhd", weights, value_cache[where].float())
