"""A CPU model of FlashInfer's native module, which misreads its input as each build does.

It goes by version number, not by our probe, so the two can disagree. test_direct.py holds it to
what the real modules did on Hopper.
"""

import functools
import re
import types

import numpy as np
import torch
from packaging.version import Version

from tests.rig import model_activation, model_row_scaled
from tests.rig.model_routing import METHODS, Era, check, raw, route
from tests.support.problems import as_float

FP8 = torch.float8_e4m3fn
_MOST_TOKENS_WHEN_TUNING = 600


class NativeModel:
    def __init__(self, version, folder):
        self.era = Era(Version(version))
        source = next(folder.rglob("csrc/trtllm_fused_moe_kernel_launcher.cu")).read_text()
        # The parameters' names and order, and what is returned, come from the build's own C++.
        self.declared = {
            name: (
                returns,
                [each.split()[-1] for each in re.sub("//.*", "", parameters).split(",")],
            )
            for returns, name, parameters in re.findall(
                r"(?m)^(\S+) (trtllm_fp[48]_\w+_moe)\(([^)]*)\) \{", source
            )
        }

    def trtllm_get_valid_moe_configs(self, *arguments):
        return [[8, 0]]

    def __getattr__(self, name):
        if name not in self.declared:
            raise AttributeError(name)
        returns, parameters = self.declared[name]

        def call(*values):
            if len(values) != len(parameters):
                raise TypeError(f"{name} expects {len(parameters)} arguments, got {len(values)}")
            arguments = _DEFAULTS | dict(zip(parameters, values, strict=True))
            call = types.SimpleNamespace(**arguments)
            results = self._run_fp4(call) if "fp4" in name else self._run(call, _kernel(name, call))
            return results if returns.startswith("Array") else results[0]

        return call

    def _run_fp4(self, call):
        """This launcher is lent a buffer for the weights, and always writes bf16 to it."""
        given = vars(call)
        buffer = given.get("topk_weights", call.expert_weights)
        call.expert_indices = given.get("topk_ids", given.get("expert_indices"))
        call.expert_weights = None
        results = self._run(call, "nvfp4" if call.hidden_states.dtype == torch.uint8 else "mxfp4")
        if len(results) == 3:
            raw(buffer, torch.bfloat16).copy_(raw(results[1], torch.bfloat16))
        return results[::2] if self.era.before("0.6.5") else results

    def _run(self, call, kernel):
        era, tokens = self.era, len(call.hidden_states)
        block, per_tensor = kernel == "block", kernel == "per-tensor"
        check(tokens > 0, "a kernel is launched with an empty grid")
        is_fp4 = kernel.endswith("fp4")
        input_types = (torch.uint8, torch.bfloat16, FP8) if is_fp4 else (FP8,)
        check(call.hidden_states.dtype in input_types, "hidden_states has a wrong type")
        model_activation.check_call(era, call, kernel)
        check(call.weight_layout != 1, "no kernel for MajorMn weights")
        check(len(call.gemm1_weights) == call.local_num_experts, "weights are for other experts")
        if block:
            wanted = (call.hidden_states.shape[1] // 128, tokens)
            check(call.hidden_states_scale.shape == wanted, "hidden_states_scale has a wrong shape")
        if block and era.before("0.5.0"):
            check(call.tile_tokens_dim in (8, 16, 32, 64), "no kernel for this tile")
        if not (block or per_tensor):
            model_row_scaled.check_call(era, call, kernel)
        if per_tensor and era.before("0.5.0") and call.tile_tokens_dim == 8:
            check(call.hidden_states.shape[1] % 512 == 0, "no kernel for this hidden size")
        if tokens > _MOST_TOKENS_WHEN_TUNING and _is_tuning():  # Nobody reads that result.
            return [call.output]
        weights, ids = route(era, call, "nvfp4" if is_fp4 else kernel)

        is_llama4 = METHODS[call.routing_method_type] == "Llama4"
        token_scales = torch.ones(tokens, dtype=torch.float32)
        if per_tensor and (is_llama4 or era.before("0.5.3")):
            token_scales = weights.flatten()[:tokens]
        local = ids.flatten() - call.local_expert_offset
        here = (local >= 0) & (local < call.local_num_experts)
        if block or per_tensor:
            x = raw(call.hidden_states).float() * token_scales[:, None]
        else:
            x = model_row_scaled.input_values(call, kernel)
        rows = torch.zeros(len(local), x.shape[1], dtype=torch.float32)
        if block:
            x = x * raw(call.hidden_states_scale).T.repeat_interleave(128, 1)
        # Tokens that are alike are computed once, which makes the self-check's batches quick.
        examples, kind_of = _kinds(x)
        (pairs,) = here.nonzero(as_tuple=True)
        tasks, task_of = (local[pairs].long() * tokens + kind_of[pairs // call.top_k]).unique(
            return_inverse=True
        )
        if len(tasks):
            inputs = x[examples[tasks % tokens]]
            rows[pairs] = self._through_experts(call, kernel, tasks // tokens, inputs)[task_of]
        rows = rows.bfloat16().float()

        if not call.do_finalize:
            weights = weights.bfloat16()
            mislabels = era.within("0.6.8", "0.6.16") and not is_fp4
            if mislabels and getattr(call.routing_logits, "itemsize", 2) == 4:
                weights = torch.cat([weights, weights]).view(-1).view(torch.float32).view(ids.shape)
            return [rows.bfloat16(), weights, torch.where(here, torch.arange(len(here)), -1).int()]
        if not call.use_routing_scales_on_input or era.within("0.5.3", "0.6.16"):
            rows = rows * torch.where(here, weights.flatten(), 0)[:, None]
        return [raw(call.output).copy_(rows.view(tokens, call.top_k, -1).sum(1))]

    def _through_experts(self, call, kernel, expert_of, inputs):
        """Take each row of `inputs` through its expert. The rows are sorted by expert."""
        experts, counts = expert_of.unique_consecutive(return_counts=True)
        if kernel == "block":  # Experts with equally many rows run together, which is quicker.
            results, starts = torch.empty_like(inputs), counts.cumsum(0) - counts
            for count in counts.unique().tolist():
                for some in (counts == count).nonzero()[:, 0].split(8):
                    places = starts[some, None] + torch.arange(count)
                    results[places] = self._block_experts(call, experts[some], inputs[places])
            return results
        run = functools.partial(model_row_scaled.expert, self.era, call, kernel)
        if kernel == "per-tensor":
            run = functools.partial(self._per_tensor_expert, call)
        return torch.cat([*map(run, experts.tolist(), inputs.split(counts.tolist()))])

    def _block_experts(self, call, experts, x):
        """`x` is [experts, rows, hidden]."""

        def product(rows, weights, scales):
            """Each block's sums are scaled, which is less work than scaling its weights."""
            blocks = raw(weights).view(torch.uint8).index_select(0, experts)
            if blocks.ndim == 3:
                blocks = blocks.unflatten(2, (-1, 128)).transpose(1, 2)
            sums = rows.unflatten(2, (-1, 128)).transpose(1, 2) @ as_float(blocks).mT
            factors = raw(scales)[experts].mT[:, :, None, :, None]
            sums = (sums.unflatten(3, (-1, 128)) * factors).sum(1).flatten(2)
            if call.use_shuffled_weight:
                sums = sums.unflatten(2, (-1, 2, 8)).mT.flatten(2)
            return sums

        first = product(x, call.gemm1_weights, call.gemm1_weights_scale)
        up, gate = _requantized(first, 1e-20 / 448).chunk(2, -1)
        floor = 0.0 if self.era.before("0.6.2") else torch.finfo().tiny
        hidden = model_activation.gated(call, experts[:, None, None], up, gate)
        return product(_requantized(hidden, floor), call.gemm2_weights, call.gemm2_weights_scale)

    def _per_tensor_expert(self, call, expert, x):
        def matrix(weights):
            return model_row_scaled.unshuffled(as_float(raw(weights)[expert]))

        first = x @ matrix(call.gemm1_weights).T
        hidden = model_activation.fused(call, expert, first, raw(call.output1_scales_gate_scalar))
        hidden = hidden * raw(call.output1_scales_scalar)[expert]
        second = hidden.clamp(-448, 448).to(FP8).float()
        second = second @ matrix(call.gemm2_weights).T
        return second * raw(call.output2_scales_scalar)[expert]


_DEFAULTS = {
    **dict.fromkeys(("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm1_bias", "gemm2_bias")),
    "routing_logits": None,
    "routing_replay_out": None,
    "expert_weights": None,
    "do_finalize": True,
    "norm_topk_prob": True,
    "weight_layout": 0,
    "quantization_type": 1,
    "use_routing_scales_on_input": False,
}


def _is_tuning():
    from flashinfer.autotuner import AutoTuner

    return AutoTuner.get().is_tuning_mode


def _kernel(name, call):
    if "block" in name:
        return "mxfp8" if call.quantization_type == 2 else "block"
    return "per-channel" if "channel" in name else "per-tensor"


def _kinds(rows):
    """Return a row number for each distinct row, and which of those each row is."""
    data = rows.contiguous().numpy()
    whole_rows = data.view(f"V{data.shape[1] * data.itemsize}")[:, 0]
    _, examples, kind_of = np.unique(whole_rows, return_index=True, return_inverse=True)
    return torch.from_numpy(examples), torch.from_numpy(kind_of)


def _requantized(values, least_scale):
    blocks = values.unflatten(-1, (-1, 128))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).clamp_min(least_scale)
    return ((blocks / scales).clamp(-448, 448).to(FP8).float() * scales).flatten(-2)
