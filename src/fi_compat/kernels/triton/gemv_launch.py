"""Launches the matrix-vector products."""

import torch

from fi_compat.kernels.common.configs import FewTokens
from fi_compat.kernels.common.dispatch import IdForm
from fi_compat.kernels.common.language import power_of_two
from fi_compat.kernels.common.launching import Path, Staged
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.pointers import address_and_type
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.triton import gemv
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu


class FewTokensPath(Path):
    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        layout, format = spec.layout, spec.format
        both = self._later | {
            "K": spec.routing.top_k,
            "ON_INPUT": spec.routing.weight_on_input,
            "HIDDEN": spec.hidden,
            "INNER": spec.intermediate,
            "SCALE_ROWS": 0 if format.is_microscaled else format.weight_scale.rows or 0,
            "GROUP": self._group,
            "SHUFFLE": layout.shuffle,
            "BLOCKED": layout.blocked,
        }
        self._down = both | {"K_WIDE": power_of_two(spec.routing.top_k)}
        self._gate_up = both | {
            "ACTIVATION": spec.activation.__name__,
            "UP_FIRST": layout.up_first,
            "INTERLEAVED": layout.interleaved,
        }

    def launch(self, given: Operands, scratch: Scratch, config: FewTokens) -> None:
        tensors, (gate_scale, up_scale, down_scale), terms, _, out = given
        spec, tokens, (first, second, places, tokens_first) = self._spec, len(out), config
        x = out.view(torch.bfloat16)  # The input waits here: only the last kernel writes `out`.
        id_form: IdForm = "local first" if places < spec.routing.top_k else "plain"
        ids, weights = self._route(given, scratch, Staged("bf16 in planes", x), id_form=id_form)
        h = scratch.lasting(torch.bfloat16, len(ids), spec.intermediate)

        def grid(of_tokens: int, strips: int) -> tuple[int, int]:
            return (of_tokens, strips) if tokens_first else (strips, of_tokens)

        both = {"PLACES": places, "TOKEN_AXIS": 0 if tokens_first else 1}
        gemv.gate_up[grid(tokens * places, spec.intermediate // first.width)](
            *(x, *self._values_and_groups(tensors.first)),
            *(gate_scale, up_scale, 0 if up_scale is None else up_scale.stride(0)),
            *(*terms[:5], ids, weights, h),
            **self._gate_up,
            **both,
            WIDTH=first.width,
            RUNS=first.runs,
            num_warps=first.warps,
        )
        gemv.down[grid(tokens, spec.hidden // second.width)](
            *(h, *self._values_and_groups(tensors.second), down_scale),
            *(terms.down_bias, ids, weights, *address_and_type(out)),
            **self._down,
            **both,
            WIDTH=second.width,
            RUNS=second.runs,
            num_warps=second.warps,
        )
