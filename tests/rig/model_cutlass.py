"""A CPU model of FlashInfer's CUTLASS MoE module, which shows what a build's Python hands over.

It has none of the defects. Those are shown on the real kernels, at the cutlass level.
"""

import re

import torch

from tests.support import cutlass_calls, oracle

_ACTIVATIONS = {"Swiglu": "SwiGLU", "SwigluStep": "SwiGLUStep", "Geglu": "GeGLU", "Relu2": "ReLU2"}


class CutlassModel:
    def __init__(self, folder):
        source = next(folder.rglob("cutlass_backend/*binding.cu")).read_text()
        self._names = {
            name: _parameters(source, start)
            for name, start in (("init", r"\n  FusedMoeRunner\("), ("run", r"void runMoe\("))
        }
        self.received = []
        """For each call, the runner's options and the call's arguments, by their names in C++."""

    def __getattr__(self, name):
        """Exports that need a GPU, and that no FP8 call uses."""
        return lambda *arguments: None

    def init(self, *options):
        return _Runner(
            dict(zip(self._names["init"], options, strict=True)), self._names["run"], self.received
        )


class _Runner:
    def __init__(self, options, names, received):
        self._options, self._names, self._received = options, names, received

    def get_tactic_num(self):
        return 1

    def run_gemm_profile(self, *arguments):
        pass

    def run_moe(self, *arguments):
        given = self._options | dict(zip(self._names, arguments, strict=False))
        self._received.append(given)
        tensors = [
            each for each in (*arguments, *(given["quant_scales"] or ())) if torch.is_tensor(each)
        ]
        assert all(each.is_contiguous() for each in tensors)
        assert given["token_selected_experts"].dtype == torch.int32
        assert given["token_final_scales"].dtype == torch.float32
        if given["use_w4_group_scaling"]:  # The model lacks that arithmetic.
            return
        name = getattr(given.get("base_activation_type"), "name", "Swiglu")
        terms = {term: given[f"swiglu_{term}"] for term in ("alpha", "beta", "limit")}
        terms = {term: float(each[0]) for term, each in terms.items() if each is not None}
        activation = oracle.Activation(_ACTIVATIONS[name], **terms)
        given["output"].copy_(cutlass_calls.right_answer(given, activation))


def _parameters(source, start):
    declared = re.search(start + r"(.*?)\) \{", source, re.DOTALL)[1]
    return [each.partition("=")[0].split()[-1] for each in declared.split(",")]
