"""Defects of one format's kernel: per-tensor FP8, and FP4."""

from fi_compat.versions.assumptions import holds
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import arithmetic, binaries
from fi_compat.versions.trtllm.defect import Defect
from fi_compat.versions.trtllm.defects.calls import is_fp4, is_nvfp4, is_per_tensor
from fi_compat.versions.trtllm.remedies import Remedy

PER_TENSOR = (
    Defect(
        "per-tensor-weights-on-input", "0.4.1 to 0.5.2", "0.5.3",
        trigger="the per-tensor kernel with any routing but Llama 4",
        symptom="the routing weights also scale the first GEMM's input",
        remedy=Remedy.BLOCK_KERNEL,
        upstream=2030, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: is_per_tensor(call) and not call.spec.routing.weight_on_input,
        marker="per-tensor-weights-on-input",
    ),
    Defect(
        "per-tensor-hidden-size", "0.4.1 to 0.5.2", "0.5.3",
        trigger="the per-tensor kernel with a hidden size that is not a multiple of 512",
        symptom="for some batch sizes no GEMM kernel fits: RuntimeError",
        remedy=Remedy.BLOCK_KERNEL,
        upstream=None, evidence="launcher", effect=Effect.RAISES,
        spoils=lambda call: is_per_tensor(call) and call.spec.hidden % 512,
        # The kernel table is not shipped. This marker dates the table that was tried, 0.4.1's.
        marker="per-tensor-weights-on-input",
    ),
    Defect(
        "per-tensor-arity", "0.6.8", "0.6.8.post1",
        trigger="every per-tensor call",
        symptom="Python passes one argument too few: TypeError",
        remedy=Remedy.BLOCK_KERNEL,
        upstream=3094, evidence="python", effect=Effect.RAISES,
        spoils=is_per_tensor, marker="per-tensor-arity",
    ),
    Defect(
        "activation-type-needs-enum", "0.6.3", "0.6.4",
        trigger="a per-tensor call with an integer activation_type, which is the default",
        symptom="AttributeError: 'int' object has no attribute 'value'",
        remedy=Remedy.ENUM_MEMBER,
        upstream=2507, evidence="hopper", effect=Effect.RAISES,
        spoils=is_per_tensor,
        marker="activation-type-needs-enum",
    ),
    Defect(
        "llama4-weight-twice", "0.5.3 to 0.6.15.post1", "0.6.16",
        trigger="Llama 4 routing with use_routing_scales_on_input",
        symptom="the weight multiplies the expert's output as well as its input",
        remedy=Remedy.OUR_INPUT_WEIGHT,
        upstream=4180, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("Llama4"), marker="llama4-weight-twice",
    ),
    Defect(
        "llama4-no-kernel", "0.6.11, 0.6.11.post1", "0.6.11.post2",
        trigger="Llama 4 routing",
        symptom="the second GEMM's kernels are filtered out: RuntimeError",
        remedy=Remedy.OUR_INPUT_WEIGHT,
        upstream=3303, evidence="launcher", effect=Effect.RAISES,
        spoils=lambda call: call.native("Llama4"), marker="llama4-no-kernel",
    ),
)  # fmt: skip

FP4 = (
    Defect(
        "fp4-logits-misread", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="the FP4 function with fp32 logits and any routing but DeepSeekV3",
        symptom="the launcher accepts them and the kernel reads them as bf16: wrong experts",
        remedy=Remedy.BF16_LOGITS,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: is_fp4(call) and call.native() and call.setup.logits == "bf16",
        provided=lambda features: not holds(features, "logits-read-as-given"),
    ),
    Defect(
        "fp4-hidden-size", "all", None,
        trigger="FP4 with a hidden size that is not a multiple of 256",
        symptom="an error, or on some builds before 0.7.7 wrong values",
        remedy=Remedy.PAD_HIDDEN,
        upstream=9333, evidence="reported", effect=Effect.WRONG,
        spoils=lambda call: is_fp4(call) and call.spec.hidden % 256,
    ),
    Defect(
        "fp4-tiles-of-512", "0.4.1 to 0.6.4", "0.6.5",
        trigger="NVFP4 with a hidden size that is not a multiple of 512",
        symptom="for short batches no GEMM kernel fits: RuntimeError",
        remedy=Remedy.PAD_HIDDEN,
        upstream=None, evidence="launcher", effect=Effect.RAISES,
        spoils=lambda call: is_nvfp4(call) and call.spec.hidden % 512,
        provided=binaries.have_only_fp4_tiles_of_512,
    ),
    Defect(
        "nvfp4-bias-ignored", "0.4.1 to 0.6.2", "0.6.3",
        trigger="NVFP4 with gemm1_bias or gemm2_bias",
        symptom="the bias is left out, because the GEMM was built without one",
        remedy=Remedy.OTHER_BACKEND,
        upstream=None, evidence="source", effect=Effect.WRONG,
        spoils=lambda call: is_nvfp4(call) and arithmetic.has_bias(call.spec),
        provided=lambda features: binaries.are_from(features, "0", "0.6.3"),
    ),
    Defect(
        "fp4-input-overflow", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="FP4 once tokens x hidden size passes 2^31",
        symptom="the launcher misjudges the input's scales: an error",
        remedy=Remedy.CHUNK_BY_INPUT,
        upstream=2853, evidence="source", effect=Effect.RARE,
        spoils=is_fp4, marker="fp4-input-overflow",
    ),
)  # fmt: skip
