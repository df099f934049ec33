"""Each family of models as a line of data. The tests hold it to transformers' own MoE block."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from fi_compat.models.keys import (
    ALPHA,
    BETA,
    BIASED,
    EXPERTS,
    GROUPS,
    LATENT,
    LIMIT,
    LIMITS_BY_LAYER,
    NORM,
    SCALE,
    SCORE,
    TOP_K,
)
from fi_compat.models.keys import WIDTH as _WIDTH
from fi_compat.spec.activations import Activation, GeGLU, ReLU2, SwiGLU


@dataclass(frozen=True)
class Family:
    reads: tuple[str, ...] = ()
    """The keys that the model's own code follows. A config must give those not in `values`."""
    values: Mapping[str, object] = field(default_factory=dict)
    """For a key that is read, its default in transformers. For another, the only value that is
    known: a config must not contradict it, since engines differ over which of the two wins."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The family's own spellings of our keys."""
    bias: Literal["scores", "logits", "linear"] | None = None
    activation: type[Activation] = SwiGLU
    step_limits: str | None = None
    """The key that lists a limit for each layer. A layer that has one computes `SwiGLUStep`."""
    mtp_keys: Mapping[str, str] = field(default_factory=dict)
    """Keys that take the place of ours in the MTP layers, where the config sets them."""
    unless: "tuple[str, str, Family] | None" = None
    """Where this key has this value, that family applies instead."""
    hash_layers: bool = False
    """Its first layers look their experts up by token id."""
    gate_bias_steers: bool = False
    """Checkpoints call the bias on the scores `gate.bias`, as if it were added to the logits."""
    expert_biases: bool = False
    interleaved: bool = False
    """Checkpoints alternate gate and up rows."""
    scaled_gate: bool = False
    """The router has learnt factors on its input and on each expert's weight."""

    def reading(self, *keys: str) -> "Family":
        return replace(self, reads=(*self.reads, *keys))

    def given(self, **values: object) -> "Family":
        return replace(self, values={**self.values, **values})

    def narrow(self) -> "Family":
        """Most families keep `intermediate_size` for their dense layers. In these it is ours."""
        return replace(self, keys={**self.keys, _WIDTH: "intermediate_size"})


_SOFTMAX = Family()
_QWEN = _SOFTMAX.reading(NORM)
_V2 = _SOFTMAX.reading(SCALE, "topk_method").given(norm_topk_prob=False)
_V2 = replace(_V2, unless=("topk_method", "group_limited_greedy", _V2.reading(*GROUPS)))
_SIGMOID = Family().given(scoring_func="sigmoid")
_BIASED = replace(_SIGMOID, bias="scores")
_V3 = _BIASED.reading(NORM, SCALE, *GROUPS)
_LIKE_V3 = _V3.given(n_group=1, topk_group=1)
_V4 = Family((SCALE, LIMIT), {SCORE: "sqrtsoftplus"}, bias="scores", gate_bias_steers=True)
_DSPARK_KEYS = {EXPERTS: "dspark_n_routed_experts", TOP_K: "dspark_num_experts_per_tok"}
_CLAMPED = {ALPHA: 1.702, BETA: 1.0, LIMIT: 7.0}
_OSS = Family((ALPHA, LIMIT), _CLAMPED, bias="linear", expert_biases=True).narrow()
_DBRX_KEYS = {"hidden_size": "d_model", _WIDTH: "ffn_hidden_size", "num_hidden_layers": "n_layers"}

_LINES = {
    "qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe lara_mini mellum": _QWEN,
    "qwen4_exp qwen4_moe": _QWEN.given(norm_topk_prob=True),
    "olmoe flex_olmo": _QWEN.narrow(),
    "qwen3_5_moe qwen3_vl_moe": _SOFTMAX,
    "mixtral minimax aria hunyuan_v1_moe": _SOFTMAX.narrow(),
    "granitemoe granitemoeshared granitemoehybrid granitemoe_swa": _SOFTMAX.narrow(),
    "jamba": _SOFTMAX.narrow().given(norm_topk_prob=False),
    "dbrx": replace(_QWEN, keys=_DBRX_KEYS),
    "mistral4": _QWEN.reading(SCALE),
    "mistral_large4": _SOFTMAX.reading(SCALE),
    "cohere2_moe": replace(
        _SOFTMAX.narrow(), unless=(SCORE, "sigmoid", _SIGMOID.narrow().reading(NORM))
    ),
    "deepseek_v2": _V2,
    "deepseek_ocr2 unlimited_ocr": _V2.given(routed_scaling_factor=1.0, topk_method="greedy"),
    "ernie4_5_moe": Family(bias="scores"),
    "gemma4 diffusion_gemma": Family(activation=GeGLU, scaled_gate=True),
    "gpt_oss": replace(_OSS, interleaved=True),
    "openai_privacy_filter": _OSS,
    "llama4": _SIGMOID.narrow().given(norm_topk_prob=False, moe_apply_router_weight_on_input=True),
    "flint": _SIGMOID.reading(NORM),
    "kolibri1 kolibri1_1": replace(_SIGMOID.reading(NORM), bias="logits"),
    "minimax_m2": _BIASED.narrow(),
    "minimax_m3 minimax_m3_vl": _BIASED.narrow().reading(SCALE, ALPHA, LIMIT).given(**_CLAMPED),
    "afmoe hy_v3 laguna": _BIASED.reading(SCALE),
    "step3p5": replace(_BIASED.reading(SCALE), step_limits=LIMITS_BY_LAYER[0]),
    "lfm2_moe": _BIASED.reading(NORM, SCALE, BIASED),
    "deepseek_v3 deepseek_v32 kimi_k2 axk1 beam": _V3,
    "bailing_hybrid": replace(_V3, step_limits=LIMITS_BY_LAYER[1]),
    "glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa": _V3,
    "axk2 dots1 dots3_note exaone_moe minicpm5_moe solar_open": _LIKE_V3,
    "param2moe sarvam_mla sarvam_moe": _LIKE_V3.given(norm_topk_prob=True),
    "mimo_v2_flash": _LIKE_V3.given(routed_scaling_factor=1.0),
    "glm5_next hy_v4 hy_v4_vl": _LIKE_V3.reading(LIMIT),
    "kimi_linear": _LIKE_V3.reading(LATENT),
    "nemotron_h": replace(_LIKE_V3.reading(LATENT), activation=ReLU2),
    # No defaults: transformers, vLLM and SGLang each have others.
    "deepseek_v4 deepseek_ref": replace(_V4, hash_layers=True),
    "deepseek_v41": replace(_V4, mtp_keys=_DSPARK_KEYS),
}
BUILT_IN = {name: family for names, family in _LINES.items() for name in names.split()}
FAMILIES = dict(BUILT_IN)
"""With those that the user has registered."""


class Lack(NamedTuple):
    part: Literal["routing", "activation", "experts"]
    text: str


_NORMED = Lack("experts", "each expert's output is normalised before the sum")
_CAPPED = Lack("activation", "the activation caps gate and up with tanh")
_PLAIN_MLP = Lack("activation", "the experts have no gate, and their activation is not ReLU²")
_CAPACITY = Lack("routing", "the routing drops tokens beyond an expert's capacity")

UNSUPPORTED: dict[str, tuple[Lack, ...]] = {
    "doge": (Lack("experts", "an expert is a pair of embedding rows, not of matrices"),),
    "ergo": (_NORMED,),
    "ernie4_5_vl_moe": (Lack("routing", "the routing has a set of experts for each modality"),),
    "inkling": (Lack("routing", "the routing normalises over the shared experts too"),),
    "inkling2": (_CAPPED,),
    "inkling2_loop": (_CAPPED,),
    "jetmoe": (Lack("routing", "a bias follows the routing's weighted sum"),),
    "longcat_flash": (Lack("routing", "the routing also chooses among identity experts"),),
    "muse_spark": (_NORMED,),
    "nllb-moe": (_CAPACITY, _PLAIN_MLP),
    "phimoe": (Lack("routing", "the routing is SparseMixer"),),
    "switch_transformers": (_CAPACITY, _PLAIN_MLP),
    "vitpose_backbone": (Lack("experts", "an expert is one linear layer, chosen by dataset"),),
    "zaya": (Lack("routing", "the routing is a network with state from layer to layer"),),
}
"""transformers' other MoE architectures."""
