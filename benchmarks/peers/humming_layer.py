"""humming's W8A8 GEMM with the tiles of its own heuristics, on gathered and on sorted rows."""

import functools
import json

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from benchmarks.peers import glue, sorting, vllm_routing
from fi_compat.spec import parts

_FP8 = {"dtype": "float8e4m3", "group_size": 128}
_GATHERED = {"gemm_type": "indexed"}
_SORTED = {"gemm_type": "grouped_contiguous", "use_m_major_input_scale": True}


class _Gemm:
    """humming is called with the default device that it expects."""

    def __init__(self, layer, pairs, kind):
        with torch.device("cpu"):
            tiles = get_heuristics_config(layer.humming_config, pairs, **kind)
        self.rows, self._width = tiles["block_shape"][0], layer.shape_n
        self._forward = functools.partial(
            layer.forward,
            valid_shape_m=pairs,
            compute_config=json.dumps(kind),
            tuning_config=json.dumps(tiles),
        )

    def __call__(self, operand, length, **order):
        result = torch.empty((length, self._width), dtype=torch.bfloat16)
        with torch.device("cpu"):
            self._forward(operand.values, result, operand.scales, **order)
        return result


def _loaded(matrix, scale):
    experts, rows, depth = matrix.shape
    layer = HummingLayer(
        num_experts=experts,
        shape_n=rows,
        shape_k=depth,
        input_config={**_FP8},
        weight_config={**_FP8, "group_size_n": 128},
        torch_dtype=torch.bfloat16,
    )
    layer.load_from_tensors({"weight": matrix.view(torch.int32), "weight_scale": scale})
    layer.transform()
    return layer


class Layer:
    def __init__(self, shape, weights):
        self._shape, self._places = shape, vllm_routing.expert_map(shape)
        self._layers = (
            _loaded(weights.gate_up, weights.gate_up_scale),
            _loaded(weights.down, weights.down_scale),
        )

    def variants(self, tokens):
        pairs = parts(tokens * self._shape.top_k * self._shape.local, self._shape.experts)
        ways = [(self._gathered, _GATHERED)] + [(self._sorted, _SORTED)] * (tokens >= 512)
        return {
            kind["gemm_type"]: functools.partial(
                run, *(_Gemm(layer, pairs, kind) for layer in self._layers)
            )
            for run, kind in ways
        }

    def _gathered(self, first, second, x, logits):
        shape = self._shape
        weights, ids = vllm_routing.top_k(shape, logits)

        def tiled(rows):
            pairs, experts, length = vllm_routing.aligned(shape, ids, rows, self._places)
            return {"sorted_ids": pairs, "expert_ids": experts, "num_tokens_padded": length}

        orders = {rows: tiled(rows) for rows in {first.rows, second.rows}}
        both = first(glue.quantize(x), ids.numel(), top_k=shape.top_k, **orders[first.rows])
        inner = glue.activate(shape, both, ids)
        results = second(inner, ids.numel(), top_k=1, **orders[second.rows])
        return glue.weighted_sum(shape, results, ids, weights)

    def _sorted(self, first, second, x, logits):
        shape = self._shape
        weights, ids = vllm_routing.top_k(shape, logits)
        quantized, order = sorting.by_expert(shape, x, ids, 1)
        both = first(quantized, len(quantized.values), expert_layout=order.starts)
        inner = glue.activate(shape, both, ids, order.rows)
        results = second(inner, len(both), expert_layout=order.starts)
        return glue.weighted_sum(shape, results, ids, weights, order.rows)
