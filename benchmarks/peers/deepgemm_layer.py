"""The contiguous grouped GEMM of the DeepGEMM that vLLM ships, at each alignment that can pay."""

import functools

import deep_gemm
import torch

from benchmarks.peers import glue, sorting, vllm_routing


class Layer:
    def __init__(self, shape, weights):
        self._shape, self._weights = shape, weights
        deep_gemm.set_pdl(True)

    def variants(self, tokens):
        load = tokens * self._shape.top_k / self._shape.experts
        alignments = [64] * (load <= 200) + [128] * (load >= 30) + [256] * (load >= 200)
        return {f"{rows} rows": functools.partial(self._run, rows) for rows in alignments}

    def _run(self, rows, x, logits):
        shape, stored = self._shape, self._weights
        deep_gemm.set_mk_alignment_for_contiguous_layout(rows)
        weights, ids = vllm_routing.top_k(shape, logits)
        quantized, order = sorting.by_expert(shape, x, ids, rows)

        def gemm(operand, matrix, scale):
            result = torch.empty((len(operand.values), matrix.shape[1]), dtype=torch.bfloat16)
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                *((operand.values, operand.scales.T), (matrix, scale), result, order.ends),
                use_psum_layout=True,
                disable_ue8m0_cast=True,
            )
            return result

        both = gemm(quantized, stored.gate_up, stored.gate_up_scale)
        inner = glue.activate(shape, both, ids, order.rows)
        results = gemm(inner, stored.down, stored.down_scale)
        return glue.weighted_sum(shape, results, ids, weights, order.rows)
