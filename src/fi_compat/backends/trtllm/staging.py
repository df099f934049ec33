"""The work on either side of FlashInfer's call, in PyTorch.

On a GPU, `triton_staging` does the same in one launch each. This is its definition, and the path
for machines without Triton.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.backends.trtllm import row_scaled
from fi_compat.numerics import fp8
from fi_compat.numerics.staging import LEAST_SUM, NEVER, QUIET, SPARE
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.tensors import Batch, ExpertTensors, is_plain, present
from fi_compat.versions.trtllm.call_setup import FIRST_LATE, CallSetup
from fi_compat.versions.trtllm.remedies import Remedy


class Staged(NamedTuple):
    """FlashInfer's input. There are `setup.rows` consecutive rows for each token."""

    x: Tensor
    x_scale: Tensor | None
    tables: Sequence[Tensor]
    """Logits or packed choices, one tensor per call."""
    factors: Tensor | None = None
    """[calls, rows]: what each partial result is to be multiplied by."""
    quiet: Tensor | None = None
    """[rows]: NaN in these rows comes from dividing zero by zero, and stands for zero."""
    left_out: Tensor | None = None
    """[rows, 2]: packed choices that the tables lack, since the kernel would lose them. Or 0."""


def logits_dtype(setup: CallSetup, given: torch.dtype) -> torch.dtype:
    if setup.logits == "either":
        return torch.bfloat16 if given == torch.bfloat16 else torch.float32
    return torch.float32 if setup.logits == "fp32" else torch.bfloat16


def scale_is_plain(spec: LayerSpec, x: Tensor, x_scale: Tensor | None) -> bool:
    if x_scale is None or not x_scale.is_contiguous():
        return False
    return x_scale.shape == (spec.hidden // BLOCK, x.shape[0]) or is_foreign(spec)


def logits_are_plain(setup: CallSetup, logits: Tensor) -> bool:
    as_given = setup.kind == "native" and setup.logits != "bf16-in-fp32"
    return as_given and logits_dtype(setup, logits.dtype) == logits.dtype and is_plain(logits)


def is_foreign(spec: LayerSpec) -> bool:
    """Is this a drop-in call in a format that only FlashInfer reads? Its input is left alone."""
    return "fp8_quantization_type" in spec.options


def new_tables(
    setup: CallSetup, rows: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Sequence[Tensor]]:
    """Allocate logits. Returns a [calls, rows, columns] view to fill, and what to pass."""
    if setup.logits != "bf16-in-fp32":
        tables = torch.empty((setup.calls, rows, setup.columns), dtype=dtype, device=device)
        return tables, tables.unbind()
    # The kernel reads the front of the whole buffer, not the front of each row.
    passed = torch.empty((setup.calls, rows, setup.columns), dtype=torch.float32, device=device)
    halves = passed.view(torch.bfloat16).view(setup.calls, 2, rows, setup.columns)
    return halves[:, 0], passed.unbind()


def stage(setup: CallSetup, spec: LayerSpec, tensors: ExpertTensors, batch: Batch) -> Staged:
    """Quantise the input and put the routing in the form that `setup` hands over."""
    if setup.kind == "native":
        assert batch.logits is not None
        dtype = logits_dtype(setup, batch.logits.dtype)
        view, tables = new_tables(setup, len(batch.x), dtype, batch.x.device)
        view.copy_(batch.logits)
        return _activations(setup, spec, tensors, batch, None)._replace(tables=tables)

    weights, ids = batch.choice(spec, tensors.router_bias)
    local = tensors.places_of(ids, spec)
    weights = weights.float().masked_fill(local < 0, 0)
    if spec.routing.weight_on_input:
        staged = _activations(setup, spec, tensors, batch, weights.reshape(-1, 1))
        weights = torch.ones_like(weights)
    else:
        staged = _activations(setup, spec, tensors, batch, None)
        local, weights = _merge_duplicates(local, weights)

    padding = (0, setup.rows * setup.choices - spec.routing.top_k)
    local = torch.nn.functional.pad(local, padding, value=-1).reshape(-1, setup.choices)
    weights = torch.nn.functional.pad(weights, padding).reshape(-1, setup.choices)
    starts = torch.arange(setup.calls, device=local.device)[:, None, None] * setup.slice_size
    column = local - starts
    mine = (column >= 0) & (column < setup.slice_size)
    weights = weights * torch.ones_like(mine)
    if setup.most_late is not None:
        late = (local >= FIRST_LATE) * (local >= FIRST_LATE).cumsum(-1) - setup.most_late
        left_out = [torch.where(late == place, _pack(local, weights[0]), 0) for place in (1, 2)]
        staged = staged._replace(left_out=torch.stack(left_out, 1).sum(-1, dtype=torch.int32))
        mine &= late <= 0
    encode = _packed if setup.kind == "packed" else _synthetic
    tables, factors = encode(setup, column, weights.masked_fill(~mine, 0), mine)
    return staged._replace(tables=tables, factors=factors)


def _merge_duplicates(local: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    same = local[:, :, None] == local[:, None, :]
    repeated = same.tril(-1).any(-1)
    return local.masked_fill(repeated, -1), torch.where(same, weights[:, None, :], 0).sum(-1)


def _activations(
    setup: CallSetup,
    spec: LayerSpec,
    tensors: ExpertTensors,
    batch: Batch,
    row_weights: Tensor | None,
) -> Staged:
    if setup.kernel.row_scaled:
        return Staged(*row_scaled.quantized(setup, spec, tensors, batch, row_weights), ())
    x, scale = batch.x, batch.x_scale
    if setup.kernel.static_input:
        if x.dtype != fp8.DTYPE:
            x = x.float() / present(tensors.first.input_scale)
        x = _repeat(x, setup.rows)
        if row_weights is not None:
            x = x.float() * row_weights
        return Staged(x if x.dtype == fp8.DTYPE else fp8.cast(x), None, ())

    if scale is None:
        x, scale = fp8.quantize(x, 1, BLOCK)
    elif is_foreign(spec):
        return Staged(x.contiguous(), scale.contiguous(), ())
    else:
        scale = scale.T.expand(len(x), spec.hidden // BLOCK)
    x, scale = _repeat(x, setup.rows), _repeat(scale, setup.rows)
    if row_weights is not None:
        scale = scale * row_weights
    quiet = None
    if Remedy.CLEAR_ZEROS in setup.remedies:
        quiet = fp8.dequantize(x, scale).abs().amax(-1) < QUIET
    return Staged(x, scale.T.contiguous(), (), quiet=quiet)


def _repeat(rows: Tensor, times: int) -> Tensor:
    repeated = rows[:, None].expand(-1, times, -1).contiguous().flatten(0, 1)
    return repeated if is_plain(repeated) else repeated.clone()


def _packed(
    setup: CallSetup, column: Tensor, weights: Tensor, mine: Tensor
) -> tuple[Sequence[Tensor], None]:
    return _pack(torch.where(mine, column + setup.offset, -1), weights).unbind(), None


def _pack(ids: Tensor, weights: Tensor) -> Tensor:
    return ids.int() << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF


def _synthetic(
    setup: CallSetup, column: Tensor, weights: Tensor, mine: Tensor
) -> tuple[Sequence[Tensor], Tensor | None]:
    calls, rows, _ = column.shape
    if setup.kind == "sigmoid-logits":
        # The kernel divides by the row's sum of sigmoids; `factors` multiplies it back.
        factors, unchosen, spare = weights.sum(-1), NEVER, NEVER
        total = factors[..., None]
        shares = torch.where(total > LEAST_SUM, weights / (2 * total), 0.25)
        values = torch.logit(shares).clamp_min(NEVER)
    elif setup.all_local:
        factors, unchosen, spare, values = None, 0.0, 0.0, weights
    else:
        factors, unchosen, spare, values = None, -torch.inf, SPARE, weights
    logits = weights.new_full((calls, rows, setup.columns + 1), unchosen)
    logits[..., setup.slice_size :] = spare
    if setup.all_local:  # These take the picks beyond `choices`.
        logits[..., setup.slice_size : setup.slice_size + setup.top_k - setup.choices] = 1
    if setup.all_local and setup.kind == "sigmoid-logits":
        # A row of padding has no choice, and the kernel would divide by its sum of zero.
        logits = logits.where(mine.any(-1, keepdim=True), 0)
    logits = logits.scatter(-1, torch.where(mine, column, setup.columns), values)[..., :-1]
    view, tables = new_tables(setup, rows, logits_dtype(setup, torch.bfloat16), logits.device)
    view.copy_(logits)
    return tables, factors


def combine(partials: Sequence[Tensor], staged: Staged, out: Tensor) -> None:
    """Sum each token's partial results, in fp32, into `out`, which may be narrower."""
    parts = torch.stack([each[:, : out.shape[1]] for each in partials]).float()
    if staged.quiet is not None:
        parts = parts.masked_fill(staged.quiet[:, None] & parts.isnan(), 0)
    if staged.factors is not None:
        parts = parts * staged.factors[..., None]
    out.copy_(parts.view(len(partials), len(out), -1, out.shape[1]).sum((0, 2)))
