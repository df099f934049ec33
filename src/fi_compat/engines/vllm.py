"""Where vLLM takes FlashInfer, on the way to serving Qwen3, Qwen3-Next, DeepSeek and Llama 4.

A file or a function that one release lacks is passed over, so one table serves all releases.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from fi_compat.engines.decision import Decision, Lever
from fi_compat.engines.deployment import Deployment
from fi_compat.engines.source import Source
from fi_compat.engines.uses import Place
from fi_compat.spec.activations import SwiGLUStep
from fi_compat.versions.cutlass.defects import DEFECTS

_WRAPPERS = "utils/flashinfer.py"
_BACKENDS = "v1/attention/backends"
_LAYERS = "model_executor/layers"
_MOE = f"{_LAYERS}/fused_moe"
_LINEAR = "model_executor/kernels/linear"
_COMMUNICATORS = "distributed/device_communicators"
_GDN_FILES = f"{_LAYERS}/mamba/gdn/qwen_gdn_linear_attn.py", f"{_LAYERS}/mamba/gdn_linear_attn.py"
_TRTLLM_FP8_FILE = f"{_MOE}/experts/trtllm_fp8_moe.py"
HAS_TRTLLM_ATTENTION = "supports_trtllm_attention()"
FUSION_FILE = "compilation/passes/fusion/allreduce_rms_fusion.py"

_FP8 = "block", "per-tensor", "per-channel"
_DECODE = "flashinfer.BatchDecodeWithPagedKVCacheWrapper"
_CONTEXT_PARALLELISM = (
    *("BatchDCPPrefillWrapper", "TrtllmDCPContextWrapper"),
    *("use_dcp", "self.use_dcp", "self.dcp_world_size > 1"),
)
_NOT_TRTLLM = (*_CONTEXT_PARALLELISM, "fast_plan_decode")
_ATTENTION_LEVERS = (
    Lever("v1/attention/backend.py", "def validate_configuration("),
    Lever("attention/backends/abstract.py", "def validate_configuration("),
)
_TRTLLM_GATE = Place(_WRAPPERS, ("has_flashinfer_trtllm_fused_moe",))
_EXPERTS_LEVERS = (Lever(f"{_MOE}/modular_kernel.py", "def is_supported_config("),)
_LINEAR_LEVERS = (Lever(f"{_LINEAR}/__init__.py", ".is_supported("),)

_Test = Callable[[Deployment, Source], bool]


def _is_on(variable: str, deployment: Deployment, vllm: Source) -> bool:
    """Read one of vLLM's switches as it would."""
    default = re.search(rf"\n    {variable}: .* = (\w+)", vllm.text("envs.py") or "")
    if default is None:
        return False
    return deployment.settings.get(variable, str(int(default[1] == "True"))) != "0"


def _says(vllm: Source, file: str, text: str) -> bool:
    return text in (vllm.text(file) or "")


def _on(*majors: int, formats: tuple[str | None, ...] | None = None) -> _Test:
    return lambda d, vllm: d.major in majors and (formats is None or d.format in formats)


def _takes_fp8_moe(deployment: Deployment, vllm: Source) -> bool:
    """Before it had a list of MoE kernels to go through, vLLM took FlashInfer only if asked."""
    if deployment.settings.get("--moe-backend", "auto") not in ("auto", "flashinfer_trtllm"):
        return False
    has_list = vllm.text(f"{_MOE}/oracle/fp8.py") is not None
    return deployment.settings.get("VLLM_USE_FLASHINFER_MOE_FP8", str(int(has_list))) != "0"


def _wants_throughput(deployment: Deployment) -> bool:
    return deployment.settings.get("VLLM_FLASHINFER_MOE_BACKEND") == "throughput"


def _declines_the_activation(d: Deployment, vllm: Source) -> bool:
    """Of its FP8 trtllm experts, none takes a cap after SiLU, and the per-tensor ones no terms."""
    asks = _says(vllm, _TRTLLM_FP8_FILE, "moe_config.swiglu_limit is not None")
    return d.activation is SwiGLUStep or (d.has_terms and d.format == "per-tensor" and asks)


def _trtllm(format: str, *functions: str) -> Decision:
    files = _TRTLLM_FP8_FILE, f"{_MOE}/flashinfer_trtllm_moe.py"
    return _adapted_moe(
        (_TRTLLM_GATE, *(Place(file, functions) for file in files)),
        lambda d, vllm: (
            (d.major, d.format) == (10, format)
            and _takes_fp8_moe(d, vllm)
            and not _wants_throughput(d)
            and not _declines_the_activation(d, vllm)
        ),
    )


def _adapted_moe(places: tuple[Place, ...], is_default: _Test) -> Decision:
    return Decision("MoE", places, is_default, "through fi_compat", None, is_adapted=True)


def _takes_cutlass_moe(d: Deployment, vllm: Source) -> bool:
    if d.format not in _FP8 or d.activation is SwiGLUStep or not _takes_fp8_moe(d, vllm):
        return False
    if d.settings.get("VLLM_USE_FLASHINFER_MOE_FP8") == "1":
        return d.major == 9 or _wants_throughput(d)
    if d.format == "block":
        return d.major == 9 and d.expert_parallel
    is_next = d.major == 10 and _declines_the_activation(d, vllm)
    return d.format == "per-tensor" and (d.major in (9, 12) or is_next)


def _takes_gdn_prefill(d: Deployment, vllm: Source) -> bool:
    if d.settings.get("--gdn-prefill-backend", "auto") != "auto":
        return False
    # A release that has moved the decision is taken to be as eager as the newest.
    texts = [text for file in _GDN_FILES if (text := vllm.text(file))]
    has_test = all(f"is_device_capability_family({d.major}0)" in text for text in texts)
    return d.major == 9 or (d.major in (10, 12) and has_test)


def _fuses_all_reduce(d: Deployment, vllm: Source) -> bool:
    is_off = d.settings.get("fuse_allreduce_rms") == "False"
    return not is_off and d.major in (9, 10) and d.tensor_ranks > 1


def _by_attention(is_default: _Test) -> _Test:
    """The test holds unless the user has named an attention backend."""
    names = "--attention-backend", "VLLM_ATTENTION_BACKEND"
    return lambda d, vllm: not any(map(d.settings.get, names)) and is_default(d, vllm)


def keeps_to_trtllm_attention(d: Deployment, vllm: Source) -> bool:
    """Does vLLM's FlashInfer backend call only the trtllm kernels, whatever the batch?

    They need FlashInfer's cubins. Only the plug-in knows whether those can be had, from vLLM.
    """
    usual = {
        HAS_TRTLLM_ATTENTION: "True",
        "use_trtllm_attention": "True",
        "VLLM_USE_TRTLLM_ATTENTION": "1",
        "VLLM_BATCH_INVARIANT": "0",
        "--kv-cache-dtype": "auto",
        "--decode-context-parallel-size": "1",
    }
    for_all_of_10 = _says(vllm, _WRAPPERS, "is_device_capability_family(100)")
    on_its_gpu = d.capability == (10, 0) or (d.major == 10 and for_all_of_10)
    return on_its_gpu and all(d.settings.get(name, value) == value for name, value in usual.items())


def _named_attention(*names: str) -> dict[str, tuple[str, ...]]:
    return {"--attention-backend": names, "VLLM_ATTENTION_BACKEND": names}


def _prefers_flashinfer_mla(d: Deployment, vllm: Source) -> bool:
    first = re.search(r"Enum\.(FLASHINFER|CUTLASS)_MLA,", vllm.text("platforms/cuda.py") or "")
    return d.major == 10 and (first is None or first[1] == "FLASHINFER")


MOE = (
    _trtllm(
        "block", "_apply_block_scale", "_block_scale_kwargs", "flashinfer_fused_moe_blockscale_fp8"
    ),
    _trtllm("per-tensor", "_apply_per_tensor", "flashinfer_fused_moe_per_tensor_scale_fp8"),
    _adapted_moe(
        (Place(f"{_MOE}/experts/trtllm_mxfp4_moe.py"),),
        lambda d, vllm: (d.major, d.format) == (10, "mxfp4") and d.activation is not SwiGLUStep,
    ),
    _adapted_moe(
        (_TRTLLM_GATE, Place(f"{_MOE}/experts/trtllm_nvfp4_moe.py")), _on(10, formats=("nvfp4",))
    ),
)
_CUTLASS_FILES = [f"{folder}/flashinfer_cutlass_moe.py" for folder in (f"{_MOE}/experts", _MOE)]
_ON_HOPPER_IN_MXFP4 = _on(9, formats=("mxfp4",))
CUTLASS_MOE = Decision(
    "CUTLASS MoE",
    tuple(Place(file, skip=("prepare_mxfp4_weights",)) for file in _CUTLASS_FILES),
    _takes_cutlass_moe,
    "through fi_compat",
    None,
    named_by={
        "--moe-backend": ("flashinfer_cutlass",),
        "VLLM_FLASHINFER_MOE_BACKEND": ("throughput",),
    },
    is_adapted=True,
    only_if=lambda d, vllm: not _ON_HOPPER_IN_MXFP4(d, vllm),
)
CUTLASS_MXFP4_MOE = Decision(
    "CUTLASS MoE",
    tuple(map(Place, _CUTLASS_FILES)),
    lambda d, vllm: False,  # It comes after the triton_kernels package, where that can run.
    "vLLM's next MoE kernel",
    _EXPERTS_LEVERS,
    named_by=CUTLASS_MOE.named_by,
    only_if=_ON_HOPPER_IN_MXFP4,
    spoiled_by=DEFECTS["cutlass-descriptor-race"],
)
BF16_MOE = Decision(
    "bf16 MoE",
    (_TRTLLM_GATE, Place(f"{_MOE}/experts/trtllm_bf16_moe.py")),
    lambda d, vllm: d.settings.get("--moe-backend", "auto") == "auto",
    "vLLM's next MoE kernel",
    _EXPERTS_LEVERS,
    "--moe-backend triton",
    {"--moe-backend": ("flashinfer_trtllm",)},
    only_if=_on(10, formats=("bf16",)),
)
AUTOTUNING = Decision(
    "autotuning",
    (
        Place(
            "model_executor/warmup/kernel_warmup.py",
            ("flashinfer_autotune", "_run_flashinfer_autotune_dummy_runs"),
            skip=("use_autotune_v2",),
        ),
    ),
    lambda d, vllm: d.major >= 9,
    "each rank by itself",
    (Lever("model_executor/warmup/kernel_warmup.py", "def flashinfer_autotune("),),
    "--no-enable-flashinfer-autotune",
    is_adapted=True,
)
SAMPLER = Decision(
    "sampler",
    (
        # vLLM imports its FlashInfer attention, only to ask whether the GPU is supported.
        Place(f"{_BACKENDS}/flashinfer.py", ()),
        Place("v1/sample/ops/topk_topp_sampler.py", ("flashinfer_sample",)),
    ),
    lambda d, vllm: d.major >= 8 and _is_on("VLLM_USE_FLASHINFER_SAMPLER", d, vllm),
    "vLLM's own",
    (Lever("envs.py", "VLLM_USE_FLASHINFER_SAMPLER"),),
    "VLLM_USE_FLASHINFER_SAMPLER=0",
    {"VLLM_USE_FLASHINFER_SAMPLER": ("1",)},
)
GDN_PREFILL = Decision(
    "GDN prefill",
    tuple(Place(file) for file in _GDN_FILES),
    _takes_gdn_prefill,
    "Triton",
    tuple(Lever(file, '"gdn_prefill_backend"') for file in _GDN_FILES),
    "--gdn-prefill-backend triton",
    {"--gdn-prefill-backend": ("flashinfer",)},
    "GDN",
    signpost=r"flashinfer\.gdn_prefill\b",
)
ATTENTION = Decision(
    "attention",
    (Place(f"{_BACKENDS}/flashinfer.py", skip=_NOT_TRTLLM, is_optional=True),),
    _by_attention(_on(10)),
    "FLASH_ATTN",
    _ATTENTION_LEVERS,
    "--attention-backend FLASH_ATTN",
    _named_attention("flashinfer"),
    "attention",
    signpost=r"\nclass FlashInferBackend\(",
    only_if=keeps_to_trtllm_attention,
)
# Without the trtllm kernels, the same backend goes through FlashInfer's wrapper classes.
WRAPPED_ATTENTION = replace(
    ATTENTION,
    places=(
        Place(
            f"{_BACKENDS}/flashinfer.py",
            skip=_CONTEXT_PARALLELISM,
            objects={
                "prefill_wrapper": "flashinfer.BatchPrefillWithPagedKVCacheWrapper",
                "decode_wrapper": _DECODE,
                "self.plan": f"{_DECODE}.plan",
                "_cached_module.plan": "data/csrc/batch_prefill_jit_binding.cu:"
                "BatchPrefillWithKVCachePlan",
            },
            is_optional=True,
        ),
    ),
    only_if=lambda d, vllm: not keeps_to_trtllm_attention(d, vllm),
)
MLA = Decision(
    "MLA decode",
    (Place(f"{_BACKENDS}/mla/flashinfer_mla.py", is_optional=True),),
    _by_attention(_prefers_flashinfer_mla),
    "vLLM's next MLA backend",
    _ATTENTION_LEVERS,
    "--attention-backend CUTLASS_MLA",
    _named_attention("flashinfer_mla"),
    "MLA",
    signpost=r"\nclass FlashInferMLABackend\(",
)
SPARSE_MLA = Decision(
    "sparse MLA",
    (
        Place(
            f"{_BACKENDS}/mla/flashinfer_mla_sparse.py", skip=("_PrimsTSPlans",), is_optional=True
        ),
    ),
    _by_attention(_on(10)),
    "FLASHMLA_SPARSE",
    _ATTENTION_LEVERS,
    "--attention-backend FLASHMLA_SPARSE",
    _named_attention("flashinfer_mla_sparse"),
    "sparse MLA",
)
MLA_PREFILL = Decision(
    "MLA prefill",
    (Place(f"{_BACKENDS}/mla/prefill/trtllm_ragged.py"),),
    lambda d, vllm: False,  # For DeepSeek's head sizes, FlashAttention comes first.
    "FLASH_ATTN",
    (Lever(f"{_BACKENDS}/mla/prefill/base.py", "def validate_configuration("),),
    named_by={"mla_prefill_backend": ("trtllm_ragged",)},
)
MLA_KEYS = Decision(
    "MLA key concatenation",
    (Place(_WRAPPERS, ("_flashinfer_concat_mla_k",)),),
    lambda d, vllm: d.major > 0 and d.tensor_ranks == 1,  # It needs all 128 heads on one rank.
    "vLLM's own",
    (Lever(f"{_LAYERS}/attention/mla_attention.py", "if self._use_flashinfer_concat_mla_k"),),
    layer="MLA",
)
DEEPSEEK_V4 = tuple(
    Decision(
        "DeepSeek-V4 attention",
        (Place("models/deepseek_v4/nvidia/flashinfer_sparse.py", (kind,)),),
        is_default,
        fallback,
        (Lever("models/deepseek_v4/nvidia/model.py", "return DeepseekV4FlashMLAAttention"),),
        named_by=_named_attention("flashinfer_mla_sparse_dsv4") if fallback else {},
        layer="DeepSeek-V4",
    )
    for kind, is_default, fallback in (
        ("DeepseekV4FlashInferMLAAttention", _on(), "FlashMLA"),
        ("DeepseekV4FlashInferSM120Attention", _on(12), None),
    )
)
FP8_LINEAR = Decision(
    "FP8 linear layers",
    (
        Place(_WRAPPERS, ("bmm_fp8", "_bmm_fp8")),
        Place(f"{_LINEAR}/fp8/flashinfer.py", ("FlashInferTrtllmFp8BlockLinearKernel",)),
    ),
    _on(10, 12, formats=_FP8),
    "vLLM's next linear kernel",
    _LINEAR_LEVERS,
)
MXFP8_LINEAR = Decision(
    "MXFP8 linear layers",
    (Place(_WRAPPERS, ("mm_mxfp8", "_mm_mxfp8")), Place(f"{_LINEAR}/mxfp8/flashinfer.py")),
    _on(10, formats=("mxfp8",)),
    "vLLM's next linear kernel",
    _LINEAR_LEVERS,
)
_WORKSPACE = Place(
    f"{_COMMUNICATORS}/flashinfer_all_reduce.py",
    ("_create_workspace",),
    skip=("all_ranks_support_mnnvl", "is_mnnvl_fabric_supported"),
)
ALL_REDUCE_FUSION = Decision(
    "all-reduce fusion",
    (_WORKSPACE, Place(FUSION_FILE)),
    _fuses_all_reduce,
    "not fused",
    (Lever("config/compilation.py", "fuse_allreduce_rms:"),),
    "-cc.pass_config.fuse_allreduce_rms=false",
    {"fuse_allreduce_rms": ("true",)},
    signpost=r"\.allreduce_fusion\((?s:.*)\nclass AllReduceFusionPass\(",
)
ALL_REDUCE = Decision(
    "all-reduce",
    (_WORKSPACE, Place(_WORKSPACE.file, ("FlashInferAllReduce",), _WORKSPACE.skip)),
    lambda d, vllm: d.tensor_ranks > 1 and _is_on("VLLM_ALLREDUCE_USE_FLASHINFER", d, vllm),
    "vLLM's own",
    (Lever("envs.py", "VLLM_ALLREDUCE_USE_FLASHINFER"),),
    "VLLM_ALLREDUCE_USE_FLASHINFER=0",
    {"VLLM_ALLREDUCE_USE_FLASHINFER": ("1",)},
)
COMMUNICATION = Decision(
    "communication module",
    # Every CUDA worker imports these, even with one rank, and they catch only ImportError.
    tuple(
        Place(file, (), ("allreduce_fusion", "TorchDistBackend", *_WORKSPACE.skip))
        for file in (_WORKSPACE.file, "compilation/collective_fusion.py")
    ),
    lambda d, vllm: d.major > 0,
    "left out",
    None,
)

DECISIONS = (
    *(*MOE, CUTLASS_MOE, CUTLASS_MXFP4_MOE, BF16_MOE),
    *(AUTOTUNING, SAMPLER, GDN_PREFILL, ATTENTION, WRAPPED_ATTENTION),
    *(MLA, SPARSE_MLA, MLA_PREFILL, MLA_KEYS, *DEEPSEEK_V4, FP8_LINEAR, MXFP8_LINEAR),
    *(COMMUNICATION, ALL_REDUCE_FUSION, ALL_REDUCE),
)
