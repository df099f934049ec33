# The pinned FlashInfer builds: the one list behind nox, GitHub Actions and docs/support.md.
#
# version:  as pip spells it. A `.devYYYYMMDD` version is a nightly.
# why:      the behaviour that this pin stands for.
# launcher: compile its C++ for the launcher level of the rig (needs nvcc).
# hopper:   part of the Hopper run.
# cutlass:  the formats for which the cutlass level builds its real CUTLASS MoE kernels.
nightly_index: https://flashinfer.ai/whl/nightly/
# The first release with a kernel for each weight format that 0.4.1 lacks.
formats_since: {mxfp8: "0.6.4", per-channel: "0.7.1"}
builds:
  - version: "0.4.1"
    why: demands fp32 logits and reads them as bf16; routes at most 384 experts, top-8
    launcher: true
    hopper: true
    cutlass: [block, per-tensor]
  - version: "0.4.1.dev20251027"
    why: the parameters of 0.4.1, but bf16 logits and 512 experts, top-10
  - version: "0.5.0"
    why: tile_tokens_dim is ignored; first release that routes Qwen3-Next
  - version: "0.5.2"
    why: last with the launcher written as functions
  - version: "0.5.3"
    why: launcher rewritten as classes; last with tile_tokens_dim
    hopper: true
  - version: "0.6.0"
    why: tile_tokens_dim is gone
  - version: "0.6.2"
    why: last without a pre-routed function; last to ignore topk_group
  - version: "0.6.3"
    why: first pre-routed function, which does not write output=
    launcher: true
    hopper: true
    cutlass: [block]
  - version: "0.6.5"
    why: do_finalize is inserted mid-signature; list return announced; tuning can break later calls
    launcher: true
  - version: "0.6.6"
    why: last to pick the wrong experts for Qwen3-Coder
  - version: "0.6.7"
    why: softmax routing rewritten; reads an fp32 bias as bf16
    hopper: true
  - version: "0.6.8"
    why: routing by compiled tiers; logits and bias read in their own type
  - version: "0.6.11"
    why: Sigmoid routing arrives; Llama 4 finds no GEMM kernel
    launcher: true
  - version: "0.6.12"
    why: last to ignore MiniMax2's scaling factor
    hopper: true
  - version: "0.6.15"
    why: output= on the logits functions; last where a missing tier is only logged
  - version: "0.6.18"
    why: pre-routed calls take an (ids, weights) pair
  - version: "0.7.8"
    why: the newest release
    launcher: true
    hopper: true
    cutlass: [block, per-tensor]

# The serving engines, each run from its published wheel with the plug-in.
#
# builds: the builds that `nox -s engines` pairs it with.
# ci:     those of them that a plain `nox` and GitHub Actions run.
# hopper: those on which it also runs on a Hopper GPU.
engines:
  - name: vllm
    version: "0.11.2"
    why: first with Qwen3 and Qwen3-Next routing; sends tile_tokens_dim=None
    builds: &engine_builds ["0.4.1", "0.5.3", "0.6.3", "0.6.11", "0.7.8"]
    ci: ["0.4.1"]
  - name: vllm
    version: "0.20.2"
    why: wants the bf16 and MXINT4 functions, and the newer enums
    builds: *engine_builds
  - name: vllm
    version: "0.35.0"
    why: tunes across ranks at start-up; takes FlashInfer's sampler and GDN prefill by default
    builds: *engine_builds
    hopper: ["0.4.1"]
  - name: vllm
    version: "0.36.0"
    why: the newest release
    builds: *engine_builds
    ci: ["0.4.1"]
  - name: sglang
    version: "1.0.1"
    why: the newest release; names activations and tuner caches that older builds lack
    builds: *engine_builds
    ci: ["0.6.3"]
