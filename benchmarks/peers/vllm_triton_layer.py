"""vLLM's Triton path, with its default tiles and with each table that it ships for Hopper.

Only its two activation quantisers are replaced by glue: they are part of a far larger library.
"""

import functools
import json

import torch
import triton.language as tl
import vllm_fused_moe

from benchmarks.peers import glue, vllm_routing, wheels

_BLOCK = [128, 128]
_FP8 = {"use_fp8_w8a8": True, "block_shape": _BLOCK, "compute_type": tl.bfloat16}
_FP8 |= dict.fromkeys(
    ("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False
)


class Layer:
    def __init__(self, shape, weights):
        self._shape, self._weights, self._places = shape, weights, vllm_routing.expert_map(shape)
        paths = (wheels.folder() / "tiles").glob(f"E={shape.local},N={shape.inner},*")
        self._tables = [json.loads(path.read_text()) for path in sorted(paths)]

    def variants(self, tokens):
        _, local, top_k, hidden, inner = self._shape[:5]
        sizes = tokens, local, inner, hidden, top_k
        tiles = {"default": vllm_fused_moe.get_default_config(*sizes, "fp8_w8a8", _BLOCK)}
        for number, table in enumerate(self._tables):
            listed = [int(key) for key in table if key.isdigit()]
            tiles[f"table {number}"] = table[str(min(listed, key=lambda n: abs(n - tokens)))]
        return {name: functools.partial(self._run, each) for name, each in tiles.items()}

    def _run(self, tiles, x, logits):
        shape, stored, rows = self._shape, self._weights, tiles["BLOCK_SIZE_M"]
        weights, ids = vllm_routing.top_k(shape, logits)
        if self._places is None and 4 * ids.numel() <= shape.experts:  # vLLM's own shortcut.
            order = None, ids.flatten(), torch.full((1,), ids.numel() * rows, dtype=torch.int32)
        else:
            order = vllm_routing.aligned(shape, ids, rows, self._places)

        def gemm(quantized, matrix, scale, is_second):
            result = x.new_empty((*ids.shape, matrix.shape[1]))
            vllm_fused_moe.invoke_fused_moe_triton_kernel(
                *(quantized.values, matrix, result, quantized.scales, scale, weights, *order),
                *(is_second, 1 if is_second else shape.top_k, tiles),
                **_FP8,
            )
            return result

        ids_to_skip_by = None if self._places is None else ids
        both = gemm(glue.quantize(x, overlap=False), stored.gate_up, stored.gate_up_scale, False)
        inner = glue.activate(shape, both.flatten(0, 1), ids_to_skip_by, overlap=False)
        results, out = gemm(inner, stored.down, stored.down_scale, True), torch.empty_like(x)
        torch.ops._moe_C.moe_sum(results, out, ids_to_skip_by, self._places)
        return out
