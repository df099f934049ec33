"""Where SGLang takes FlashInfer, on the way to serving Qwen3, Qwen3-Next, DeepSeek and Llama 4."""

from dataclasses import replace

from fi_compat.engines import sglang_defaults as defaults
from fi_compat.engines.decision import Decision, Lever
from fi_compat.engines.deployment import Deployment, Layer
from fi_compat.engines.source import Source
from fi_compat.engines.uses import Place
from fi_compat.versions.cutlass.defects import DEFECTS

_BACKENDS = "srt/layers/attention"
_QUANTIZATION = "srt/layers/quantization"
_MOE = "srt/layers/moe"
_FP8_FILE = f"{_QUANTIZATION}/fp8_utils.py"
_GDN_FILE = f"{_BACKENDS}/linear/kernels/gdn_flashinfer.py"
_MLA_FILE = f"{_BACKENDS}/trtllm_mla_backend.py"
_CUTLASS_FILE = f"{_MOE}/moe_runner/flashinfer_cutlass.py"
_TRTLLM_FILE = f"{_MOE}/moe_runner/flashinfer_trtllm.py"
_TUNING_FILE = "srt/model_executor/runner/flashinfer_autotune.py"

STEP = "handle_deterministic_inference"
"""The step in the resolution of SGLang's options after which the plug-in sets its own."""
RESOLUTION = Lever("srt/arg_groups/pipeline.py", f"run_hook({STEP},")
_BY_OPTION = (RESOLUTION,)

ATTENTION_OPTIONS = (
    *("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend"),
    "--speculative-draft-attention-backend",
)
_RAGGED = "flashinfer.BatchPrefillWithRaggedKVCacheWrapper"
_LATENT = "flashinfer.BatchMLAPagedAttentionWrapper"


def _import(part: str, place: Place, least_major: int) -> Decision:
    """SGLang imports these whatever the model, before it has read its arguments."""
    return Decision(part, (place,), lambda d, sglang: d.major >= least_major, "left out", None)


def _in_fp8_file(*functions: str) -> Place:
    """Its module's own imports have their decision in `IMPORTS`."""
    skip = "fp8_blockscale_gemm_sm90", *["mm_mxfp8"] * ("flashinfer_mm_mxfp8" not in functions)
    return Place(_FP8_FILE, functions, skip)


def _trtllm(format: str, *places: Place) -> Decision:
    is_default = defaults.on_trtllm(format)
    return Decision("MoE", places, is_default, "through fi_compat", None, is_adapted=True)


def _fp8_trtllm(format: str, kind: str) -> Decision:
    runner = Place(_TRTLLM_FILE, ("fused_experts_none_to_flashinfer_trtllm_fp8",))
    wrapper = Place(f"{_MOE}/flashinfer_trtllm_moe.py", (f"trtllm_fp8_{kind}_wrapper",))
    return _trtllm(format, _ACTIVATIONS, runner, wrapper)


def _other_runner(part: str, format: str, runner: str, place: Place) -> Decision:
    return Decision(
        part,
        (place,),
        defaults.on_trtllm(format),
        runner,
        _BY_OPTION,
        f"--moe-runner-backend {runner}",
        {"--moe-runner-backend": defaults.TRTLLM_RUNNERS},
        only_if=lambda d, sglang: d.format == format,
    )


def _backend(
    name: str,
    part: str,
    layer: Layer,
    *places: Place,
    only_if: defaults.Test = lambda d, sglang: True,
) -> Decision:
    """One of SGLang's attention backends."""
    return Decision(
        part,
        places,
        lambda d, sglang: defaults.attention(d) == name,
        "fa4 or triton" if name == "trtllm_mha" else "triton",
        _BY_OPTION,
        "--attention-backend triton",
        dict.fromkeys(ATTENTION_OPTIONS, (name,)),
        layer,
        only_if=only_if,
    )


def _checks_versions(deployment: Deployment, sglang: Source) -> bool:
    return not defaults.is_set(deployment, "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK")


def _only_if_named(part: str, place: Place, setting: str, *values: str) -> Decision:
    return Decision(part, (place,), defaults.never, "SGLang's own", None, None, {setting: values})


_MXINT4_FILE = f"{_QUANTIZATION}/compressed_tensors/schemes/compressed_tensors_w4a4_mxint4_moe.py"
IMPORTS = (
    _import("MXINT4 kernels", Place(_MXINT4_FILE, ()), 1),
    _import("MXFP8 kernels", Place(_FP8_FILE, (), ("fp8_blockscale_gemm_sm90",)), 10),
    _import("communication module", Place(f"{_MOE}/token_dispatcher/flashinfer_utils.py", ()), 1),
)

_ACTIVATIONS = Place(_TRTLLM_FILE, ("get_activation_type",))
MOE = (
    _fp8_trtllm("block", "block_scale_moe_out"),
    _fp8_trtllm("mxfp8", "block_scale_moe_out"),
    _fp8_trtllm("per-tensor", "per_tensor_scale_moe"),
    _trtllm("mxfp4", Place(f"{_QUANTIZATION}/mxfp4_flashinfer_trtllm_moe.py")),
    _trtllm(
        "nvfp4", _ACTIVATIONS, Place(_TRTLLM_FILE, ("fused_experts_none_to_flashinfer_trtllm_fp4",))
    ),
)
BF16_MOE = _other_runner(
    "bf16 MoE",
    "bf16",
    "triton",
    Place(_TRTLLM_FILE, ("fused_experts_none_to_flashinfer_trtllm_bf16",)),
)
_BF16_ACTIVATIONS = Decision(
    "bf16 MoE's activation",
    (_ACTIVATIONS,),
    BF16_MOE.is_default,
    "looked up by fi_compat",
    None,
    is_adapted=True,
)
_QUANTIZER = _in_fp8_file("flashinfer_mxfp8_quantize")
MXFP8_MOE = _other_runner("MXFP8 MoE", "mxfp8", "deep_gemm", _QUANTIZER)
MXFP4_INPUT = Decision(
    "quantised input of MXFP4 experts",
    (_QUANTIZER,),
    defaults.quantizes_mxfp4_input,
    "bf16 input",
    _BY_OPTION,
    "--flashinfer-mxfp4-moe-precision bf16",
)
_CUTLASS_CALL = {"flashinfer_cutlass_fused_moe": "flashinfer.fused_moe.cutlass_fused_moe"}
_CUTLASS_IMPORTS = "_flashinfer_cutlass_fused_moe"
CUTLASS_MXFP4_MOE = Decision(
    "CUTLASS MoE",
    (
        Place(
            f"{_QUANTIZATION}/mxfp4_flashinfer_cutlass_moe.py",
            skip=("preprocess_moe_weights_for_sm90_mixed_gemm_humming",),
        ),
        Place(
            _CUTLASS_FILE,
            (_CUTLASS_IMPORTS, "_fused_experts_flashinfer_mxfp4_cutlass"),
            ("weight_global_scale is not None",),
            _CUTLASS_CALL,
        ),
    ),
    lambda d, sglang: defaults.moe_runner(d) == "flashinfer_mxfp4",
    "marlin",
    _BY_OPTION,
    "--moe-runner-backend marlin",
    {"--moe-runner-backend": ("flashinfer_mxfp4",)},
    only_if=lambda d, sglang: d.major not in (9, 10),
)
CUTLASS_MXFP4_MOE_ON_HOPPER = replace(
    CUTLASS_MXFP4_MOE,
    only_if=lambda d, sglang: d.major == 9,
    spoiled_by=DEFECTS["cutlass-descriptor-race"],
)
CUTLASS_MOE = Decision(
    "CUTLASS MoE",
    (
        _ACTIVATIONS,
        Place(_CUTLASS_FILE, (_CUTLASS_IMPORTS, "_run_flashinfer_cutlass"), (), _CUTLASS_CALL),
    ),
    defaults.never,
    "through fi_compat",
    None,
    named_by={"--moe-runner-backend": ("flashinfer_cutlass",)},
    is_adapted=True,
)
AUTOTUNING = Decision(
    "autotuning",
    (Place(_TUNING_FILE, objects={"_managed_autotune_v2": "flashinfer.autotune_v2"}),),
    defaults.tunes,
    "each rank by itself, at every start",
    (Lever(_TUNING_FILE, "tuning = _json_cache_autotune("),),
    "--disable-flashinfer-autotune",
    is_adapted=True,
)
BF16_LINEAR = Decision(
    "bf16 linear layers",
    (
        Place(
            f"{_QUANTIZATION}/unquant.py",
            ("initialize_bf16_gemm_config", "_bf16_splitk_gemm_out", "_bf16_low_m_autotune"),
        ),
    ),
    defaults.takes_bf16_gemm,
    "torch",
    _BY_OPTION,
    "--bf16-gemm-backend torch",
    {"--bf16-gemm-backend": ("cutedsl",)},
)
FP8_LINEAR = Decision(
    "FP8 linear layers",
    (_in_fp8_file("gemm_fp8_nt_groupwise"),),
    defaults.takes_block_gemm,
    "triton",
    _BY_OPTION,
    "--fp8-gemm-backend triton",
    {"--fp8-gemm-backend": ("flashinfer_trtllm", "flashinfer_cutlass")},
    only_if=lambda d, sglang: d.format != "mxfp8",
)
PER_TENSOR_LINEAR = Decision(
    "FP8 linear layers",
    (_in_fp8_file("flashinfer_bmm_fp8"),),
    lambda d, sglang: d.major >= 9 and d.format == "per-tensor",
    None,
)
MXFP8_LINEAR = Decision(
    "MXFP8 linear layers",
    (_in_fp8_file("flashinfer_mxfp8_quantize", "flashinfer_mm_mxfp8"),),
    lambda d, sglang: d.major >= 10 and defaults.fp8_gemm(d).startswith(("auto", "flashinfer")),
    "deep_gemm",
    _BY_OPTION,
    "--fp8-gemm-backend deep_gemm",
    {"--fp8-gemm-backend": ("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl")},
    only_if=lambda d, sglang: d.format == "mxfp8" or defaults.fp8_gemm(d) == "flashinfer_cutedsl",
)
SAMPLER = Decision(
    "sampler",
    (
        Place(
            "srt/layers/sampler.py",
            objects={
                name: f"flashinfer.sampling.{name}{plural}"
                for name, plural in (
                    ("top_k_top_p_sampling_from_probs", ""),
                    ("min_p_sampling_from_probs", ""),
                    ("top_k_renorm_prob", "s"),
                    ("top_p_renorm_prob", "s"),
                )
            },
        ),
    ),
    defaults.takes_sampler,
    "pytorch",
    _BY_OPTION,
    "--sampling-backend pytorch",
    {"--sampling-backend": ("flashinfer",)},
)
_GDN_IMPORTS = "_get_flashinfer_gdn_kernels"
GDN_PREFILL = Decision(
    "GDN prefill",
    (
        Place(
            _GDN_FILE,
            (_GDN_IMPORTS, "_run_prefill"),
            objects={"_prefill_fn": "flashinfer.gdn_prefill.chunk_gated_delta_rule"},
        ),
    ),
    defaults.takes_gdn_prefill,
    "triton",
    _BY_OPTION,
    "--linear-attn-prefill-backend triton",
    dict.fromkeys(("--linear-attn-prefill-backend", "--linear-attn-backend"), ("flashinfer",)),
    "GDN",
)
GDN_DECODE = Decision(
    "GDN decode",
    (
        # These come first: here SGLang has no next choice when the imports fail.
        Place(
            _GDN_FILE,
            ("decode", "__init__"),
            objects={
                "_decode_fn": "flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose",
                "mtp_bf16_fn": "flashinfer.gdn_kernels.gdn_decode_bf16_state.gated_delta_rule_mtp",
            },
        ),
        Place(_GDN_FILE, (_GDN_IMPORTS,)),
    ),
    defaults.takes_gdn_decode,
    "triton",
    _BY_OPTION,
    "--linear-attn-decode-backend triton",
    dict.fromkeys(("--linear-attn-decode-backend", "--linear-attn-backend"), ("flashinfer",)),
    "GDN",
)

_COUNTERS = Place(_MLA_FILE, ("_multi_ctas_kv_counter_bytes",))
_VERSION = Place("srt/entrypoints/engine.py", ("_set_envs_and_config",))
_MHA_FILE = f"{_BACKENDS}/flashinfer_backend.py"
_MLA_WRAPPERS = Place(
    f"{_BACKENDS}/flashinfer_mla_backend.py",
    objects=dict.fromkeys(("ragged_wrapper", "prefill_wrapper_ragged", "wrapper_ragged"), _RAGGED)
    | dict.fromkeys(("prefill_wrapper_paged", "wrapper_paged", "decode_wrapper"), _LATENT),
)
TRTLLM_ATTENTION = _backend(
    "trtllm_mha",
    "attention",
    "attention",
    Place(_MHA_FILE, ("__init__",)),
    _COUNTERS,
    Place(f"{_BACKENDS}/trtllm_mha_backend.py"),
)
ATTENTION = (
    TRTLLM_ATTENTION,
    _backend("flashinfer", "attention", "attention", _VERSION, only_if=_checks_versions),
    _backend(
        "flashinfer",
        "attention",
        "attention",
        Place(
            _MHA_FILE,
            skip=("_grouped_size_compiled_for_decode_kernels",),
            objects={
                **dict.fromkeys(("prefill_wrapper_ragged", "wrapper_ragged"), _RAGGED),
                "prefill_wrapper_paged": "flashinfer.BatchPrefillWithPagedKVCacheWrapper",
                "decode_wrapper": "flashinfer.BatchDecodeWithPagedKVCacheWrapper",
            },
        ),
    ),
    _backend(
        "trtllm_mla",
        "MLA",
        "MLA",
        _MLA_WRAPPERS,
        Place(_MLA_FILE),
        Place("kernels/ops/attention/utils.py", ("mla_quantize_and_rope_for_fp8",)),
    ),
    _backend("flashinfer", "MLA", "MLA", _VERSION, only_if=_checks_versions),
    _backend("flashinfer", "MLA", "MLA", _MLA_WRAPPERS),
)
SPARSE_MLA = Decision(
    "sparse MLA",
    # On a B200 it sizes these counters whichever of its sparse kernels it then calls.
    (_COUNTERS, Place(f"{_BACKENDS}/dsa_backend.py", ("_forward_standard_mha", "_forward_trtllm"))),
    lambda d, sglang: d.major == 10 and defaults.attention(d) == "dsa",
    None,
    layer="sparse MLA",
)
ALL_REDUCE_FUSION = Decision(
    "all-reduce fusion",
    (Place("srt/layers/flashinfer_comm_fusion.py"),),
    defaults.fuses_all_reduce,
    "not fused",
    _BY_OPTION,
    "--enforce-disable-flashinfer-allreduce-fusion",
    {"--flashinfer-allreduce-fusion-backend": ("auto", "trtllm", "mnnvl", "cutedsl")},
)
_NAMED_ONLY = (
    _only_if_named(
        "DeepSeek-V4 attention",
        Place(f"{_BACKENDS}/deepseek_v4_trtllm_backend.py"),
        "--dsv4-attn-backend",
        "trtllm",
    ),
    _only_if_named(
        "top-k", Place(f"{_BACKENDS}/dsv4/indexer.py"), "--dsa-topk-backend", "flashinfer"
    ),
    _only_if_named(
        "mHC",
        Place("srt/models/deepseek_v4.py", ("_flashinfer_hc_pre",)),
        "SGLANG_OPT_USE_FLASHINFER_MHC",
        *defaults.TRUE,
    ),
)

DECISIONS = (
    *(
        *IMPORTS,
        *MOE,
        BF16_MOE,
        _BF16_ACTIVATIONS,
        MXFP8_MOE,
        MXFP4_INPUT,
        CUTLASS_MXFP4_MOE,
        CUTLASS_MXFP4_MOE_ON_HOPPER,
        CUTLASS_MOE,
        AUTOTUNING,
    ),
    *(BF16_LINEAR, FP8_LINEAR, PER_TENSOR_LINEAR, MXFP8_LINEAR, SAMPLER, GDN_PREFILL, GDN_DECODE),
    *(*ATTENTION, SPARSE_MLA, ALL_REDUCE_FUSION, *_NAMED_ONLY),
)
