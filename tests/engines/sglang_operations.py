"""What SGLang's CUDA path needs compiled, written in PyTorch for a CPU that claims to be a GPU.

Each stands in for the native function alone, so SGLang's Python around it runs. Any other compiled
operation can be imported, and fails if it is called.
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import inspect
import sys
import types

import torch
import wrapt

from tests.engines import paged_attention, vllm_cpu

_PACKAGES = "sgl_kernel", "sgl_fa3", "deep_gemm"
_FA4 = "sglang.kernels.ops.attention.flash_attn.cute"


def install():
    sys.meta_path.insert(0, _CompiledPackages())
    _claim_the_kernels_version()
    wrapt.register_post_import_hook(_compile_nothing, "sglang.kernels.jit.utils.compile.loader")
    wrapt.register_post_import_hook(_look_up_late, "sglang.kernels.ops.attention.fla.op")
    wrapt.register_post_import_hook(
        _count_in_tensors, "sglang.kernels.ops.attention.fla.chunk_delta_h"
    )


def _finder(holder, functions):
    def find(name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args, **kwargs):
            raise NotImplementedError(f"{holder}.{name} has no stand-in")

        return functions.get(name, absent)

    return find


class _CompiledPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        is_compiled = name.partition(".")[0] in _PACKAGES or name.startswith(_FA4)
        if is_compiled and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _finder(module.__name__, _PREBUILT)


def _claim_the_kernels_version():
    """SGLang's check of FlashInfer's version stays on."""
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: "99" if name == "sglang-kernel" else version(name)


def _compile_nothing(loader):
    def load_jit(name, *args, **kwargs):
        module = types.ModuleType(name)
        module.__getattr__ = _finder(
            name, {"run": _route} if name == "moe_route_warp" else _JUST_IN_TIME
        )
        return module

    loader.load_jit = load_jit


def _look_up_late(aliases):
    """Triton's interpreter puts its own functions in place at a launch, after these were bound."""
    language = aliases.tl
    for name in ("exp", "exp2", "log", "log2"):
        setattr(aliases, name, lambda x, name=name: getattr(language, name)(x))


def _count_in_tensors(kernels):
    """A loop's variable is a tensor in a compiled kernel, and in the interpreter a plain int."""
    kernels.range = lambda count: (count * 0 + each for each in range(count))


def _normed(x, weight, eps):
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)


def _through_flashinfer(name, offset):
    """sglang-kernel hands its norms to FlashInfer by position, so they must bind there."""

    def bind(*arguments):
        function = getattr(importlib.import_module("flashinfer.norm"), name)
        inspect.signature(function).bind(*arguments)

    def alone(x, weight, eps=1e-6, out=None, enable_pdl=None):
        bind(x, weight, eps, out, enable_pdl)
        out = torch.empty_like(x) if out is None else out
        return out.copy_(_normed(x, offset + weight.float(), eps))

    def after_adding(x, residual, weight, eps=1e-6, enable_pdl=None):
        bind(x, residual, weight, eps, enable_pdl)
        x.copy_(_normed(residual.add_(x), offset + weight.float(), eps))

    return after_adding if "fused_add" in name else alone


def _rmsnorm(x, weight, out, residual, scale, eps):
    assert scale is None
    source = x if residual is None else residual.add_(x)
    (x if out is None else out).copy_(_normed(source, weight, eps))


def _norm_heads(q, k, q_weight, k_weight, eps):
    q.copy_(_normed(q, q_weight, eps))
    k.copy_(_normed(k, k_weight, eps))


def _rotate(q, k, cos_and_sin, positions):
    """In halves, as both Qwen models do."""
    cos, sin = cos_and_sin[positions, None].float().chunk(2, -1)
    for heads in (each[..., : cos_and_sin.shape[-1]] for each in (q, k)):
        first, second = heads.float().chunk(2, -1)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _store(k, v, keys, values, slots, *limits):
    for rows, cache in ((k, keys), (v, values)):
        cache[slots] = rows.reshape(len(rows), *cache.shape[1:])


def _rotate_and_store(q, k, v, keys, values, cos_and_sin, positions, slots):
    _rotate(q, k, cos_and_sin, positions)
    _store(k, v, keys, values, slots)


def _activate(x, out, name):
    assert name == "silu"
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _quantize_groups(x, values, scales):
    vllm_cpu.quantize_groups(x, values, scales, x.shape[-1] // scales.shape[-1], 1e-10, -448, 448)


def _quantize_whole(x, values, scale):
    """With a static scale, which is all that these runs ask for."""
    values.copy_((x.float() / scale).clamp(-448, 448))


def _route(logits, bias, weights, ids, *options):
    """By renormalised softmax, as Qwen3 does."""
    assert bias is None
    best, chosen = logits.float().topk(ids.shape[1])
    weights.copy_(best.softmax(-1))
    ids.copy_(chosen)


def _softmax(logits, out, temperatures, *launch):
    out.copy_((logits.float() / (1 if temperatures is None else temperatures[:, None])).softmax(-1))


def _flash_attention(q, k, v, cu_seqlens_q, seqused_k, page_table, softmax_scale, **options):
    """One query alone is the last of its request, so it sees all with or without a mask."""
    rows = q.flatten(0, -3)
    starts = range(len(rows) + 1) if cu_seqlens_q is None else cu_seqlens_q
    assert options["causal"] or len(rows) == len(seqused_k)
    result = paged_attention.attend(rows, k, v, page_table, seqused_k, starts, softmax_scale)
    out = torch.empty_like(q) if options.get("out") is None else options["out"]
    return out.copy_(result.view_as(out)), None


_PREBUILT = {
    **{name: _through_flashinfer(name, 0) for name in ("rmsnorm", "fused_add_rmsnorm")},
    **{name: _through_flashinfer(name, 1) for name in ("gemma_rmsnorm", "gemma_fused_add_rmsnorm")},
    "flash_attn_varlen_func": _flash_attention,
    "set_pdl": lambda is_on: None,
    "is_arch_support_pdl": lambda: True,
}
_JUST_IN_TIME = {
    "rmsnorm": _rmsnorm,
    "qknorm": _norm_heads,
    "run_rope": _rotate,
    "run_rope_store": _rotate_and_store,
    "per_token_group_quant": _quantize_groups,
    "per_tensor_quant_fp8": _quantize_whole,
    "clamp_position": lambda out, lengths: out.copy_((lengths - 1).clamp_min(0)),
    "argmax": lambda logits, out, workspace: out.copy_(logits.argmax(-1)),
    "softmax": _softmax,
    "occupancy": lambda: 1,
    "store_cache": _store,
    "run_activation": _activate,
}
