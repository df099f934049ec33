"""Small random models that an engine can load, and the right answer for their MoE blocks."""

import json
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save_file

from tests.engines import checkpoints, qwen3_next
from tests.support import oracle, problems
from tests.support.oracle import Rule

LAYERS, VOCABULARY, _HEAD = 2, 512, 64


@dataclass(frozen=True)
class Model:
    family: str
    rule: Rule
    count: int
    format: str = "block"
    hidden: int = 256
    inner: int = 128
    bias_near: float = 0.0
    layers: int = LAYERS
    activation: oracle.Activation = oracle.PLAIN
    revision: int = 0
    """Another revision has other experts, and is otherwise the same."""
    saved_as: str | None = None
    """One of `checkpoints.WRITERS`, in place of the format's usual checkpoint."""

    @property
    def block_name(self):
        return "feed_forward" if self.family == "llama4_text" else "mlp"

    def experts(self, layer):
        """Gate and up share a scale, and all experts an input scale, or vLLM would requantise."""
        made = problems.experts(
            self.count, self.hidden, self.inner, self.format, activation=self.activation
        )
        tensors = [_rolled(each, layer + 7 * self.revision) for each in made.tensors]
        static = dict(made.static)
        if static:
            shared = 1 if self.format == "static" else 4
            tensors[shared] = tensors[shared][:, :1].repeat(1, 2)
            largest = 448 if self.format == "static" else 448 * 6
            static["down_input_scale"] = torch.full((self.count,), 64 / largest)
        return replace(made, tensors=tuple(tensors), static=static)

    def bias(self, layer):
        noise = torch.rand(self.count, generator=problems.generator(layer))
        return self.bias_near + 0.2 * noise - 0.1 if self.rule.biased else None

    def errors(self, layer, x, logits, y):
        """Return the error overall and in the worst row, and how many rows were judged.

        A row whose last place is tied has no one right answer, and bf16 logits often tie.
        """
        weights, ids, margin = oracle.route(self.rule, logits, self.bias(layer))
        stored, clear = self.experts(layer), margin > 1e-4
        options = {"on_input": self.rule.on_input, "rounding": stored.rounding}
        options |= {"activation": self.activation, "biases": stored.biases}
        expected = oracle.experts(x, *stored.dense, ids, weights, **options)
        return *oracle.relative_errors(y[clear], expected[clear]), int(clear.sum())


_GPT_OSS = oracle.Activation(alpha=1.702, beta=1.0, limit=7.0, biased=True)
MODELS = {
    "qwen3": Model("qwen3_moe", Rule("Renormalize", 8), 128),
    # Its first layer is a gated delta net (GDN), and its second is attention.
    "qwen3-next": Model("qwen3_next", Rule("Renormalize", 10), 512),
    "qwen3-next-experts": Model("qwen3_moe", Rule("Renormalize", 10), 512),
    # Two ranks under tensor parallelism each need a whole block of the intermediate size.
    "qwen3-wide": Model("qwen3_moe", Rule("Renormalize", 8), 128, inner=256),
    "deepseek": Model("glm4_moe", Rule("DeepSeekV3", 8, (8, 4), 2.5), 256, bias_near=7.0),
    "llama4": Model("llama4_text", Rule("Llama4", 1), 16, "static", hidden=512),
    "nvfp4": Model("qwen3_moe", Rule("Renormalize", 8), 32, "nvfp4", hidden=512),
    "gpt-oss": Model("gpt_oss", Rule("Renormalize", 4), 32, "mxfp4", 512, 256, activation=_GPT_OSS),
}


def _rolled(tensor, steps):
    data = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return data.roll(steps, 0).view(tensor.dtype)


def write(model, folder):
    plain, quantized = plain_tensors(model), {}
    writer = checkpoints.GPT_OSS if model.family == "gpt_oss" else checkpoints.USUAL[model.format]
    writer = checkpoints.WRITERS[model.saved_as] if model.saved_as else writer
    for layer in range(model.layers):
        prefix = f"model.layers.{layer}.{model.block_name}"
        if model.rule.biased:
            quantized[f"{prefix}.gate.e_score_correction_bias"] = model.bias(layer)
        for name, tensor in writer.tensors(model.experts(layer)):
            quantized[f"{prefix}.experts.{name}"] = tensor.clone()
    unquantized = [name.removesuffix(".weight") for name, each in plain.items() if each.ndim > 1]
    is_of_modelopt = writer.config["quant_method"] == "modelopt"
    ignored = {
        "ignore"
        if is_of_modelopt or model.format in problems.MICROSCALED
        else "ignored_layers": unquantized
    }
    config = config_of(model) | {"quantization_config": writer.config | ignored}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.bfloat16() for name, each in plain.items()} | quantized
    save_file(tensors, folder / "model.safetensors")


def plain_tensors(model):
    random, hidden = problems.generator(0), model.hidden

    def matrix(rows, gain):
        return torch.randn(rows, hidden, generator=random) * gain / hidden**0.5

    tensors = {
        "model.embed_tokens.weight": matrix(VOCABULARY, hidden**0.5),
        "model.norm.weight": torch.ones(hidden),
        "lm_head.weight": matrix(VOCABULARY, 3),
    }
    if model.family == "qwen3_next":
        return tensors | qwen3_next.tensors(model, random)
    for layer in range(model.layers):
        own = {f"self_attn.{each}_proj": matrix(hidden, 0.5) for each in "qkvo"}
        own |= {f"{each}_layernorm": torch.ones(hidden) for each in ("input", "post_attention")}
        if model.family == "qwen3_moe":
            own |= {f"self_attn.{each}_norm": torch.ones(_HEAD) for each in "qk"}
        elif model.family == "gpt_oss":
            biases = {f"self_attn.{each}_proj.bias": hidden for each in "qkvo"}
            biases |= {"self_attn.sinks": hidden // _HEAD, "mlp.router.bias": model.count}
            tensors |= {
                f"model.layers.{layer}.{name}": torch.zeros(n) for name, n in biases.items()
            }
        else:  # The other families have a shared expert. This one adds nothing.
            shared = "mlp.shared_experts" if model.rule.biased else "feed_forward.shared_expert"
            own |= {f"{shared}.{each}_proj": matrix(model.inner, 1) for each in ("gate", "up")}
            own[f"{shared}.down_proj"] = torch.zeros(hidden, model.inner)
        router = "router" if model.family in ("llama4_text", "gpt_oss") else "gate"
        own[f"{model.block_name}.{router}"] = matrix(model.count, 1)
        tensors |= {f"model.layers.{layer}.{name}.weight": each for name, each in own.items()}
    return tensors


def config_of(model):
    heads, rule = model.hidden // _HEAD, model.rule
    config = {
        "model_type": model.family,
        "vocab_size": VOCABULARY,
        "hidden_size": model.hidden,
        "intermediate_size": model.inner,
        "moe_intermediate_size": model.inner,
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": _HEAD,
        "num_experts_per_tok": rule.top_k,
        "norm_topk_prob": True,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    if model.family == "qwen3_moe":
        return config | {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": model.count}
    if model.family == "qwen3_next":
        return config | qwen3_next.config(model)
    if model.family == "gpt_oss":
        return config | {"architectures": ["GptOssForCausalLM"], "num_local_experts": model.count}
    if model.family == "glm4_moe":
        return config | {
            "architectures": ["Glm4MoeForCausalLM"],
            "n_routed_experts": model.count,
            "n_shared_experts": 1,
            "n_group": rule.groups[0],
            "topk_group": rule.groups[1],
            "routed_scaling_factor": rule.scale,
            "first_k_dense_replace": 0,
            "num_nextn_predict_layers": 0,
        }
    return config | {
        "architectures": ["Llama4ForCausalLM"],
        "num_local_experts": model.count,
        "no_rope_layers": [0] * model.layers,
        "use_qk_norm": False,
    }
