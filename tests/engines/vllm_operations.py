"""What vLLM's CUDA path needs compiled, written in PyTorch for a CPU that claims to be a GPU."""

import sys
import types

import torch
import wrapt

from tests.engines import machine, paged_attention, vllm_cpu

_LIBRARIES = (
    *("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch"),
    "vllm_flash_attn._vllm_fa2_C",
)


def install():
    for name in _LIBRARIES:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    sys.meta_path.append(machine.Unused("numba"))
    operations = torch.ops._C
    operations.per_token_group_fp8_quant = vllm_cpu.quantize_groups
    operations.static_scaled_fp8_quant = vllm_cpu.quantize_static
    operations.get_cuda_view_from_cpu_tensor = lambda tensor: tensor
    operations.weak_ref_tensor = lambda tensor: tensor
    operations.silu_and_mul = _silu_and_mul
    operations.silu_and_mul_per_block_quant = _silu_and_mul_in_fp8
    for test in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(operations, f"cutlass_{test}", lambda capability: False)
    own_experts = {"topk_softmax": _route, "moe_align_block_size": _group, "moe_sum": _sum}
    vars(torch.ops._moe_C).update(own_experts, topk_softplus_sqrt=_route_by_token)
    torch.ops._C_cache_ops.reshape_and_cache_flash = _reshape_and_cache
    _on_import("vllm.vllm_flash_attn.flash_attn_interface", _flash_attention)
    _on_import("vllm.v1.sample.ops.topk_topp_sampler", _filter_in_pytorch)
    for package in ("model_executor.layers.fla", "third_party.flash_linear_attention"):
        _on_import(f"vllm.{package}.ops.op", _look_up_at_each_call)
        _on_import(f"vllm.{package}.ops.utils", lambda m: vars(m).update(is_tma_supported=False))
    _on_import("vllm.model_executor.warmup.qwen_vl_triton_warmup", _without_vision)
    _on_import("vllm.platforms.cuda", _without_cuda_libraries)
    _on_import("vllm.compilation.cuda_graph", _run_in_place_of_graphs)
    _on_import("vllm.v1.worker.gpu_worker", _on_the_cpu)


def _on_import(name, change):
    wrapt.register_post_import_hook(change, name)


def _silu_and_mul(output, x):
    gate, up = x.float().chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def _silu_and_mul_in_fp8(values, x, scales, size, *rest):
    product = torch.empty(values.shape)
    _silu_and_mul(product, x)
    vllm_cpu.quantize_groups(product, values, scales, size, 1e-10, -448, 448)


def _route(weights, ids, places, logits, renormalize, *rest):
    best, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def _route_by_token(weights, ids, places, logits, renormalize, scale, bias, tokens, table, *rest):
    ids.copy_(table[tokens[: len(ids)].long()])
    scores = torch.nn.functional.softplus(logits.float()).sqrt().gather(1, ids.long())
    weights.copy_(scale * (scores / scores.sum(-1, keepdim=True) if renormalize else scores))


def _group(ids, count, block, sorted_pairs, block_experts, length, *rest):
    """Sort the pairs of token and expert by expert, and pad each expert to whole blocks."""
    sorted_pairs.fill_(ids.numel())
    start = 0
    for expert in ids.unique().tolist():
        (pairs,) = (ids.flatten() == expert).nonzero(as_tuple=True)
        stop = start - (-len(pairs) // block) * block
        sorted_pairs[start : start + len(pairs)] = pairs
        block_experts[start // block : stop // block] = expert
        start = stop
    length.fill_(start)


def _sum(parts, output, *rest):
    output.copy_(parts.float().sum(1))


def _reshape_and_cache(key, value, keys, values, slots, *scales):
    paged_attention.remember(key, value, keys, values, slots)


def _flash_attention(module):
    def attend(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, block_table, **options):
        assert options["causal"]
        places = block_table, seqused_k, cu_seqlens_q
        return out.copy_(paged_attention.attend(q, k, v, *places, softmax_scale))

    module.flash_attn_varlen_func = attend
    module.FA4_AVAILABLE, module.FA4_UNAVAILABLE_REASON = False, "it needs a GPU"


def _filter_in_pytorch(sampler):
    """Its Triton kernel for top-k and top-p sizes its grid from the compiled code."""
    sampler.HAS_TRITON = False


def _look_up_at_each_call(module):
    """The interpreter replaces the functions of `tl`, and misses those kept under another name."""
    for name in ("exp", "exp2", "log", "log2"):
        setattr(module, name, lambda x, name=name: getattr(module.tl, name)(x))


def _without_vision(warm_up):
    """It imports torchvision, only to find that the model has no vision tower."""
    warm_up.qwen_vl_triton_warmup = lambda runner: None


def _without_cuda_libraries(module):
    def in_pytorch(config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    module.CudaPlatformBase.dist_backend = "gloo"
    module.CudaPlatformBase.get_default_ir_op_priority = staticmethod(in_pytorch)


def _run_in_place_of_graphs(module):
    """vLLM still pads each batch, and plans its attention as it does for a graph."""
    module.CUDAGraphWrapper.__call__ = lambda self, *args, **kwargs: self.runnable(*args, **kwargs)


def _on_the_cpu(module):
    """Older releases read the kind of device from the device, which here is the CPU."""
    init_device = module.Worker.init_device

    def claiming_cuda(worker):
        real, worker.device_config.device = worker.device_config.device, _CudaDevice()
        try:
            init_device(worker)
        finally:
            worker.device_config.device = real

    module.Worker.init_device = claiming_cuda


class _CudaDevice:
    type = "cuda"
