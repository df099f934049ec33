"""FlashInfer's attention, sampling and GDN prefill on a CPU.

Each call is first bound to the build's real function, so it fails as it would on a GPU. The result
then comes from PyTorch. The wrappers' `plan` methods stay real, down to the native call.
"""

import collections
import functools
import inspect
import re
import sys
import types
from pathlib import Path

import torch
import wrapt

from tests.engines import machine, paged_attention

# These need CuTe, cuTile or the CUDA runtime to be imported. What imports them stays real.
_GPU_ONLY = (
    "flashinfer.gdn_kernels",
    "flashinfer.comm.all_gather_matmul",
    "flashinfer.comm.cuda_ipc",
)

calls = collections.Counter()
"""How often each function was called."""


def install():
    sys.meta_path.insert(0, machine.Unused(*_GPU_ONLY))
    wrapt.register_post_import_hook(_replace_all, "flashinfer")
    wrapt.register_post_import_hook(
        lambda module: _replace(module, "chunk_gated_delta_rule", _delta_rule),
        "flashinfer.gdn_prefill",
    )


def _replace_all(flashinfer):
    _replace(flashinfer.decode, "trtllm_batch_decode_with_kv_cache", _decode)
    _replace(flashinfer.prefill, "trtllm_batch_context_with_kv_cache", _prefill)
    _replace(flashinfer.BatchDecodeWithPagedKVCacheWrapper, "run", _run_planned)
    _replace(flashinfer.BatchPrefillWithPagedKVCacheWrapper, "run", _run_planned)
    for name in ("top_k", "top_p", "top_k_top_p"):
        _replace(flashinfer.sampling, f"{name}_sampling_from_probs", _sample)
    _replace(flashinfer.sampling, "top_k_top_p_sampling_from_logits", _sample)
    native = types.SimpleNamespace(plan=_native_plan(Path(flashinfer.__file__).parent))
    for module in (flashinfer.decode, flashinfer.prefill):
        module.get_batch_prefill_module = lambda *args, **kwargs: native


def _replace(holder, name, compute):
    real = getattr(holder, name)
    signature = inspect.signature(real)

    @functools.wraps(real)
    def stand_in(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        calls[name] += 1
        return compute(types.SimpleNamespace(**bound.arguments))

    modules = [each for key, each in sys.modules.items() if key.startswith("flashinfer") and each]
    for each in (holder, *modules):
        if vars(each).get(name) is real:
            setattr(each, name, stand_in)


def _native_plan(package):
    declarations = (package / "data/csrc/batch_prefill_jit_binding.cu").read_text()
    count = re.search(r"KVCachePlan\((.*?)\);", declarations, re.DOTALL)[1].count(",") + 1

    def plan(*arguments):
        if len(arguments) != count:
            raise TypeError(f"the native plan takes {count} arguments, and got {len(arguments)}")
        return [0] * 15

    return plan


def _keys_and_values(cache, layout):
    pair = cache if isinstance(cache, tuple | list) else cache.unbind(1)
    return [each.transpose(1, 2) if layout == "HND" else each for each in pair]


def _attend(call, starts):
    assert call.sinks is None
    assert call.window_left == -1
    cache = _keys_and_values(call.kv_cache, getattr(call, "kv_layout", "HND"))
    places = call.block_tables, call.seq_lens, starts
    result = call.bmm2_scale * paged_attention.attend(call.query, *cache, *places, call.bmm1_scale)
    return result if call.out is None else call.out.copy_(result)


def _decode(call):
    return _attend(call, range(len(call.query) + 1))


def _prefill(call):
    return _attend(call, call.cum_seq_lens_q)


def _run_planned(call):
    plan = call.self
    keys, values = _keys_and_values(call.paged_kv_cache, plan._kv_layout)
    counts = plan._paged_kv_indptr_buf.diff()
    pages = plan._paged_kv_indices_buf[: counts.sum()].split(counts.tolist())
    lengths = (counts - 1) * keys.shape[1] + plan._paged_kv_last_page_len_buf
    starts = plan._qo_indptr_buf if "Prefill" in type(plan).__name__ else range(len(call.q) + 1)
    result = paged_attention.attend(call.q, keys, values, pages, lengths, starts, plan._sm_scale)
    return result if call.out is None else call.out.copy_(result)


def _sample(call):
    """The likeliest token is among the top k and the top p, whatever those are."""
    return (call.logits if hasattr(call, "logits") else call.probs).argmax(-1).int()


def _delta_rule(call):
    """A state is [heads, value size, key size]. `g` is the decay itself, not its logarithm."""
    assert not call.use_qk_l2norm_in_kernel
    assert getattr(call, "state_checkpoints", None) is None
    heads, size = call.v.shape[1], call.k.shape[2]
    q, k = (each.float().repeat_interleave(heads // each.shape[1], 1) for each in (call.q, call.k))
    starts = call.cu_seqlens.tolist()
    reads = getattr(call, "state_indices", None)
    reads = range(len(starts) - 1) if reads is None else reads.tolist()
    writes = getattr(call, "output_state_indices", None)
    writes = reads if writes is None else writes.tolist()
    output = torch.empty_like(call.v) if call.output is None else call.output
    states = call.initial_state.clone() if call.output_state is None else call.output_state
    for read, write, start, stop in zip(reads, writes, starts, starts[1:], strict=False):
        state = call.initial_state[read].float() if read >= 0 else 0 * states[0].nan_to_num()
        for t in range(start, stop):
            state = state * call.g[t, :, None, None]
            change = call.beta[t, :, None] * (call.v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state = state + change[:, :, None] * k[t, :, None]
            output[t] = torch.einsum("hvk,hk->hv", state, q[t]) * (call.scale or size**-0.5)
        states[write] = state
    return (output, states) if call.output_final_state else output
