"""Whole layers of an installed CUDA vLLM, with its own routing, repacking and glue.

A peer is one value of `--moe-backend`. Each is tried in every form that keeps our precision.
"""

import contextlib
import functools
import importlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

import fi_compat as fc
from benchmarks import workload
from benchmarks.peers import vllm_loading

_MOST_TOKENS = max(workload.TOKENS)
_SHORT = [tokens for tokens in workload.TOKENS if tokens <= 64]
_LONG = [tokens for tokens in workload.TOKENS if tokens >= 512]
_BY_TOKEN = json.dumps({"dtype": "float8e4m3", "group_size": 0})
_for_good = contextlib.ExitStack()


@functools.cache
def _started():
    """As the only rank of an engine. Returns its configuration."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from vllm import config, distributed, forward_context

    engine = config.VllmConfig(compilation_config=config.CompilationConfig(mode=0))
    engine.scheduler_config.max_num_batched_tokens = _MOST_TOKENS
    _for_good.enter_context(config.set_current_vllm_config(engine))
    meeting = Path(_for_good.enter_context(tempfile.TemporaryDirectory()), "store")
    distributed.init_distributed_environment(1, 0, meeting.as_uri(), 0, "gloo")
    distributed.initialize_model_parallel(1, 1)
    _for_good.enter_context(forward_context.set_forward_context(None, engine))
    forget_workspace()
    return engine


def forget_workspace():
    """vLLM keeps its scratch memory between calls, where it would go uncounted."""
    from vllm.v1.worker import workspace

    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(torch.device("cuda", 0))


class _Built:
    """One vLLM layer, as a function from tokens and logits to output."""

    def __init__(self, backend, shape, weights, name):
        with torch.device("cpu"):
            _started().kernel_config.moe_backend = backend
        self._runner = vllm_loading.loaded(shape, weights, f"{backend}-{name}")

    def __call__(self, x, logits):
        layer, hidden = self._runner.routed_experts, x.shape[1]
        wanted = layer.moe_config.hidden_dim
        with torch.device("cpu"):
            if wanted > hidden:  # Once for each batch, so the peer is not charged for it.
                if not hasattr(x, "padded") or x.padded.shape[1] != wanted:
                    x.padded = torch.nn.functional.pad(x, (0, wanted - hidden))
                x = x.padded
            id_type = layer.quant_method.topk_indices_dtype
            choice = self._runner.router.select_experts(x, logits, topk_indices_dtype=id_type)
            return layer.forward_modular(x, *choice)[:, :hidden]


class Marlin:
    def __init__(self, shape, weights):
        self._layer = _Built("marlin", shape, weights, "")

    def variants(self, tokens):
        return {"": self._layer}


class Triton:
    """With the tiles that vLLM picks, and with others that its tuner would try."""

    def __init__(self, shape, weights):
        self._shape, self._layer = shape, _Built("triton", shape, weights, "")

    def variants(self, tokens):
        load = tokens * self._shape.top_k / self._shape.experts
        if load > 48:
            tiles = [(rows, 2 * rows, 8 if rows > 64 else 4, 3) for rows in (64, 128)]
            tiles += [(128, 128, 8, 3), (128, 256, 8, 4)]
        else:
            tiles = [(16, 128, 4, 4)]
            tiles += [(32, 128, 4, 3), (64, 128, 4, 3)] if load > 8 else [(16, 64, 4, 5)]
        others = {str(each): functools.partial(self._with_tiles, *each) for each in tiles}
        return {"default": self._layer} | others

    def _with_tiles(self, rows, columns, warps, stages, x, logits):
        from vllm.model_executor.layers.fused_moe import override_config

        sizes = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": 128}
        order = {"GROUP_SIZE_M": 16 if rows >= 64 else 1, "SPLIT_K": 1}
        with override_config(sizes | order | {"num_warps": warps, "num_stages": stages}):
            return self._layer(x, logits)


class Humming:
    """On gathered and on sorted rows. Beside four bits, activations stay in bf16 as ours do."""

    def __init__(self, shape, weights):
        if isinstance(weights, fc.Mxfp4Weights | fc.Nvfp4Weights):
            forms = [("indexed", None, workload.TOKENS), ("grouped", None, _LONG)]
        else:
            forms = [("indexed", None, _SHORT), ("indexed", _BY_TOKEN, workload.TOKENS)]
            forms += [("grouped", _BY_TOKEN, _LONG)]
        self._forms = {}
        for order, inputs, sizes in forms:
            name = f"{order} {'FP8' if inputs else 'bf16'}"
            variables = {"VLLM_HUMMING_MOE_GEMM_TYPE": order}
            variables |= {"VLLM_HUMMING_INPUT_QUANT_CONFIG": inputs} if inputs else {}
            with mock.patch.dict(os.environ, variables), _compiling_only(shape, sizes):
                self._forms[name] = _Built("humming", shape, weights, name), sizes

    def variants(self, tokens):
        return {name: layer for name, (layer, sizes) in self._forms.items() if tokens in sizes}


def _compiling_only(shape, sizes):
    """humming lists a kernel for each range of pairs. Those that no size here takes are dropped."""
    module = importlib.import_module("vllm.utils.humming")
    all_ranges, pairs = module.get_heuristics_config, [tokens * shape.top_k for tokens in sizes]

    def some_ranges(**arguments):
        kept = [r for r in all_ranges(**arguments) if any(r[0] < each <= r[1] for each in pairs)]
        starts = [0, *(end for _, end, _ in kept)]
        return [[start, *each[1:]] for start, each in zip(starts, kept, strict=False)]

    return mock.patch.object(module, "get_heuristics_config", some_ranges)
