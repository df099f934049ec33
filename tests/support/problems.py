"""Seeded, unfriendly inputs: negative logits with the best near zero, and uneven scales."""

import functools
import math
from dataclasses import dataclass, fields, replace

import torch

import fi_compat as fc
from tests.support import microscales, oracle
from tests.support.oracle import FP8

STATIC_INPUT_SCALE = 8 / 448
MICROSCALED = ("mxfp8", "nvfp4", "mxfp4")
# For every two FP8 bytes, their two fp32 values as one int64.
_FP8_PAIRS = torch.arange(2**16).to(torch.uint16).view(FP8).float().view(torch.int64).numpy()


def generator(seed):
    return torch.Generator().manual_seed(seed)


@functools.cache
def _normal_bytes(device):
    values = (torch.randn(2**20 + 7, generator=generator(0)) * 90).clamp(-448, 448)
    return values.to(FP8).view(torch.uint8).to(device)


@functools.cache
def _any_bytes(device):
    return torch.randint(256, (2**20 + 7,), generator=generator(0), dtype=torch.uint8).to(device)


def _cycled(pool, shape, start):
    """Cycling through a pool is far quicker than drawing."""
    count = math.prod(shape)
    return pool.repeat(count // len(pool) + 2)[start : start + count].clone().view(shape)


def _fp8_matrices(shape, start, device):
    """Normal values with a deviation of 90."""
    return _cycled(_normal_bytes(device), shape, start).view(FP8)


def as_float(values):
    """On a CPU, looking up two bytes at a time is far quicker than PyTorch's conversion."""
    if values.is_cuda:
        return values.view(FP8).float()
    codes = values.contiguous().view(-1).view(torch.uint16).numpy()
    return torch.from_numpy(_FP8_PAIRS.take(codes)).view(torch.float32).view(values.shape)


@dataclass(frozen=True)
class Dequantized:
    """Each expert's matrix in fp32, made when it is asked for."""

    values: torch.Tensor
    scales: torch.Tensor

    def __len__(self):
        return len(self.values)

    def __getitem__(self, expert):
        values, scales = as_float(self.values[expert]), self.scales[expert]
        down, across = (*scales.shape, 1, 1)[:2]
        tiles = values.view(down, len(values) // down, across, -1)
        return tiles.mul_(scales.view(down, 1, across, 1)).view(values.shape)


@dataclass(frozen=True)
class Microscaled(Dequantized):
    global_scales: torch.Tensor | None = None

    def __getitem__(self, expert):
        matrix = microscales.decoded(self.values[expert], self.scales[expert])
        if self.global_scales is None:
            return matrix
        factors = self.global_scales[expert].view(-1, 1)
        return (matrix.view(len(factors), -1) * factors).view(matrix.shape)


@dataclass(frozen=True)
class Experts:
    """Quantised weights, with the fp32 values that they stand for."""

    format: str
    tensors: tuple
    static: dict
    activation: oracle.Activation = oracle.PLAIN
    biases: tuple = ()

    def weights(self, **share):
        kind = {"block": fc.BlockFp8Weights, "per-channel": fc.PerChannelFp8Weights}
        kind |= {"mxfp8": fc.Mxfp8Weights, "nvfp4": fc.Nvfp4Weights, "mxfp4": fc.Mxfp4Weights}
        activation = getattr(fc, self.activation.name)
        terms = (getattr(self.activation, each.name) for each in fields(activation))
        share["activation"] = activation(*terms)
        share |= zip(("gate_up_bias", "down_bias"), self.biases, strict=False)
        return kind.get(self.format, fc.PerTensorFp8Weights)(*self.tensors, **self.static, **share)

    def with_activation(self, activation):
        """Return these experts with another activation. Without a gate, half the rows are left."""
        if activation == oracle.PLAIN:
            return self
        tensors = [*self.tensors]
        # Under a limit FlashInfer wants one scale for gate and up.
        is_stepped = activation.name == "SwiGLUStep" and self.format == "static"
        one_scale = 1 if is_stepped else 4 if activation.limit else None
        for place in {0, 1, 4} & {*range(len(tensors))}:
            if not activation.gated or place == one_scale:
                tensors[place] = tensors[place].chunk(2, 1)[0].contiguous()
        random, matrices = generator(2), (tensors[0], tensors[2]) * activation.biased
        biases = (torch.randn(m.shape[:2], generator=random).to(m.device) / 2 for m in matrices)
        return replace(self, tensors=tuple(tensors), activation=activation, biases=tuple(biases))

    @property
    def dense(self):
        if self.format in MICROSCALED:
            gate_up, down = self.tensors[:2], self.tensors[2:4]
            return Microscaled(*gate_up, *self.tensors[4:5]), Microscaled(*down, *self.tensors[5:])
        return Dequantized(*self.tensors[:2]), Dequantized(*self.tensors[2:])

    def rounding(self, values, expert):
        """NVFP4 is too coarse for a float oracle to say much, so the oracle rounds as it does."""
        if self.format != "nvfp4":
            return values
        scale = self.static["input_scale" if expert is None else "down_input_scale"].to(
            values.device
        )
        return microscales.rounded(values, "nvfp4", scale if expert is None else scale[expert])

    def picked(self, experts):
        """Return a copy of these experts, in this order."""

        def pick(tensor):
            data = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            copy = data.index_select(0, experts.to(data.device)) if data.ndim else data.clone()
            return copy.view(tensor.dtype)

        static = {name: pick(tensor) for name, tensor in self.static.items()}
        return Experts(self.format, tuple(map(pick, self.tensors)), static)

    def changed(self, change):
        """Return a copy after `change(gate_up, gate_up_scale, down, down_scale)`."""
        tensors = tuple(tensor.clone() for tensor in self.tensors)
        change(*tensors)
        return Experts(self.format, tensors, self.static)


def experts(count, hidden, inner, format="block", device="cpu", activation=oracle.PLAIN):
    """`format` is one of fi_compat's, or static for per-tensor with input scales."""
    make = _remembered_experts if count * hidden * inner <= 2**25 else _experts
    return make(count, hidden, inner, format, device).with_activation(activation)


def _microscaled_experts(count, hidden, inner, format, device):
    random, tensors, global_scales = generator(count), [], []
    for rows, depth, parts, start in ((2 * inner, hidden, 2, 0), (hidden, inner, 1, 12345)):
        shape = count, rows, depth // (16 if format == "nvfp4" else 32)
        steps = torch.randint(24, shape, generator=random, dtype=torch.uint8).to(device)
        if format == "mxfp8":  # Three neighbouring powers of two.
            least = 127 - round(math.log2(2.6 * 90 * depth**0.5))
            tensors += [_fp8_matrices((count, rows, depth), start, device), least + steps // 8]
        elif format == "mxfp4":
            least = 127 - round(math.log2(2.6 * 2.9 * depth**0.5))
            values = _cycled(_any_bytes(device), (count, rows, depth // 2), start)
            tensors += [values, least + steps // 8]
        else:  # Scales from 8 to 60.
            values = _cycled(_any_bytes(device), (count, rows, depth // 2), start)
            tensors += [values, (0x50 + steps).view(FP8)]
            uneven = 0.5 + torch.rand(count, parts, generator=random).to(device)
            global_scales.append(uneven.squeeze(1) / (90 * depth**0.5))
    static = {}
    if format == "nvfp4":
        static["input_scale"] = torch.tensor(STATIC_INPUT_SCALE / 5.9, device=device)
        static["down_input_scale"] = (50 + 50 * torch.rand(count, generator=random)).to(
            device
        ) / 2688
    return Experts(format, (*tensors, *global_scales), static)


def _experts(count, hidden, inner, format, device):
    if format in MICROSCALED:
        return _microscaled_experts(count, hidden, inner, format, device)
    shapes = {
        "block": [(count, inner // 64, hidden // 128), (count, hidden // 128, inner // 128)],
        "per-channel": [(count, 2 * inner), (count, hidden)],
    }.get(format, [(count, 2), (count,)])
    random = generator(count)
    first, second = (0.5 + torch.rand(shape, generator=random).to(device) for shape in shapes)
    tensors = (
        _fp8_matrices((count, 2 * inner, hidden), 0, device),
        first / (90 * hidden**0.5),
        _fp8_matrices((count, hidden, inner), 12345, device),
        second / (90 * inner**0.5),
    )
    static = {}
    if format == "static":
        static["input_scale"] = torch.tensor(STATIC_INPUT_SCALE, device=device)
        static["down_input_scale"] = (384 + 128 * torch.rand(count, generator=random)).to(
            device
        ) / 448
    return Experts(format, tensors, static)


_remembered_experts = functools.lru_cache(maxsize=12)(_experts)


def activations(tokens, hidden, device="cpu", seed=0):
    random = generator(seed)
    uneven = 0.5 + torch.rand(tokens, -(-hidden // 128), generator=random)
    x = torch.randn(tokens, hidden, generator=random) * uneven.repeat_interleave(128, 1)[:, :hidden]
    return x.bfloat16().to(device)


def bias_for(rule, count, device="cpu"):
    """An fp32 bias whose values bf16 holds exactly, so that rounding it changes nothing."""
    if not rule.biased:
        return None
    return (0.1 * torch.randn(count, generator=generator(1))).bfloat16().float().to(device)


def logits_for(rule, tokens, count, bias=None, device="cpu", seed=0, shift=0.0, favour=None):
    """fp32 logits that bf16 holds exactly, with no choice near a tie."""
    logits = torch.randn(2 * tokens + 64, count, generator=generator(seed)).to(device)
    if favour is not None:
        logits[:, favour] += 8
    logits = (logits - logits.amax(-1, keepdim=True) - 0.125 + shift).bfloat16().float()
    clear = logits[oracle.route(rule, logits, bias)[2] > 2e-3]
    return clear[torch.arange(tokens, device=device) % len(clear)]


def quantized(x, format, factor=1.0):
    """Return FP8 values, the scale as fp8_moe takes it, and the fp32 values that they stand for."""
    tokens, hidden = x.shape
    if format in ("mxfp8", "mxfp4"):
        values, scale = microscales.encoded(x, "mxfp8")
        return values, scale, microscales.decoded(values, scale)
    if format in ("block", "per-channel"):
        runs = x.float().view(
            tokens, hidden // 128 if format == "block" else 1, 128 if format == "block" else hidden
        )
        scale = runs.abs().amax(-1).clamp_min(1e-10) / 448
        values = (runs / scale[..., None]).to(FP8)
        return values.flatten(1), scale, (values.float() * scale[..., None]).flatten(1)
    scale = torch.tensor(STATIC_INPUT_SCALE * factor, device=x.device)
    values = (x.float() / scale).clamp(-448, 448).to(FP8)
    return values, scale, values.float() * scale


def router_for(rule, bias=None):
    groups = {"n_group": rule.groups[0], "topk_group": rule.groups[1], "scale": rule.scale}
    if rule.method == "Llama4":
        return fc.Llama4Router()
    if rule.method == "DeepSeekV4":
        return fc.SqrtSoftplusRouter(rule.top_k, bias, rule.scale)
    if rule.method in ("Ernie", "GptOss"):
        return fc.SoftmaxRouter(
            rule.top_k, **{"bias" if rule.method == "Ernie" else "logit_bias": bias}
        )
    if rule.method == "TopK":
        return fc.TopKRouter(rule.top_k)
    if rule.method in ("Default", "Renormalize", "RenormalizeNaive"):
        return fc.SoftmaxRouter(rule.top_k, rule.method != "Default", **groups)
    return fc.SigmoidRouter(
        rule.top_k,
        bias,
        renormalize=rule.method not in ("Sigmoid", "TopKSigmoid", "LogitBiasSigmoid"),
        bias_on_logits=rule.method.startswith("LogitBias"),
        **groups,
    )
