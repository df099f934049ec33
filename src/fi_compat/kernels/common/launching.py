"""What the triton backend's paths share: the first launches, and the final sum."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.kernels.common import dispatch, finalize, select_experts
from fi_compat.kernels.common.configs import QUANTIZE_BLOCKS, SUM_WIDTH
from fi_compat.kernels.common.language import FUSED, HAS_DEPENDENT_LAUNCH, power_of_two
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.pointers import address_and_type
from fi_compat.kernels.common.scratch import Scratch
from fi_compat.kernels.common.tiles import list_tiles
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import Batch, Projection

# Atomic additions to one cache line wait for each other. From this many on, that shows.
_CROWD, _COUNTS_IN_A_LINE = 2048, 32


class Queues(NamedTuple):
    """Each local expert's count of pairs, `apart` entries from the next, and its list of them."""

    counts: Tensor | None = None
    apart: int = 0
    pairs: Tensor | None = None
    capacity: int = 0


_NO_QUEUES = Queues()


class Staged(NamedTuple):
    """Where the router's kernel is to put the input. It leaves alone what is there already."""

    form: dispatch.InputForm
    values: Tensor
    scales: Tensor | None = None
    planes: int = 1


class Dispatched(NamedTuple):
    """A batch in FP8, and its pairs: by expert, and then each one's local id and weight."""

    x: Tensor
    x_scale: Tensor
    queues: Queues
    ids: Tensor
    weights: Tensor


class Table(NamedTuple):
    """Each tile's expert and its pairs, for as many tiles as any routing can need."""

    experts: Tensor
    pairs: Tensor


class Path:
    """Lays out scratch memory and launches one family of kernels.

    It is run on stand-ins, for `replaying`. So it takes views of tensors, but computes nothing.
    """

    def __init__(self, spec: LayerSpec, gpu: Gpu) -> None:
        self._spec, self._wide = spec, power_of_two(spec.local_experts)
        self._group = spec.format.unit if spec.format.is_microscaled else BLOCK
        self._by_token = spec.format.input_scale.columns is None
        """FP8 input has one scale for each token, and not one for each block."""
        # Rows must be whole lines of the cache. Whether this pays is known only for Hopper.
        self._in_l2 = gpu.capability == (9, 0) and spec.hidden % 64 == 0
        can_overlap = HAS_DEPENDENT_LAUNCH and gpu.capability >= (9, 0)
        self._overlap = overlap = can_overlap and spec.hints.enable_pdl is not False
        # The first kernel of a call is launched in the ordinary way: all earlier work is then done.
        self._first: dict[str, object] = {"OVERLAP": overlap, **FUSED}
        self._later = self._first | ({"launch_pdl": True} if overlap else {})

    def _dispatch_fp8(self, given: Operands, scratch: Scratch, counters: int = 1) -> Dispatched:
        """Route the batch into queues, and quantise it unless it already is."""
        (x, x_scale), tokens = given.batch[:2], len(given.out)
        if x.dtype != fp8.DTYPE:
            x, x_scale = scratch.new(fp8.DTYPE, *x.shape), None
        queues = self._empty_queues(tokens, scratch, counters)
        if x_scale is None:  # After the queues, which gain more from a place in the output.
            blocks = 1 if self._by_token else self._spec.hidden // BLOCK
            x_scale = scratch.new(torch.float32, tokens, blocks).t()
        staged = Staged("fp8 by token" if self._by_token else "fp8 by block", x, x_scale)
        return Dispatched(x, x_scale, queues, *self._route(given, scratch, staged, queues))

    def _empty_queues(
        self, tokens: int, scratch: Scratch, counters: int = 1, host: Tensor | None = None
    ) -> Queues:
        """This is a call's first launch. Each expert gets that many counters, its count first.

        The lists of pairs lie at the end of `host`, if there is one and they fit.
        """
        spec = self._spec
        pairs = tokens * spec.routing.top_k
        in_a_line = pairs * min(_COUNTS_IN_A_LINE, spec.local_experts) // spec.num_experts
        apart = _COUNTS_IN_A_LINE if in_a_line >= _CROWD else counters
        # A token is in an expert's queue once at most, unless its duplicates cannot be merged.
        capacity = pairs if spec.routing.weight_on_input else tokens
        new = scratch.new if host is None else functools.partial(scratch.at_end_of, host)
        queues = new(torch.int32, spec.local_experts, capacity)
        counts = scratch.new(torch.int32, self._wide * apart)
        wide = power_of_two(counters)
        dispatch.clear[1,](counts, apart, self._wide, counters, wide, **self._first, num_warps=wide)
        return Queues(counts, apart, queues, capacity)

    def _new_table(self, pairs: int, rows: int, scratch: Scratch) -> Table:
        started = min(pairs, self._spec.local_experts)
        tiles = started + (pairs - started) // rows
        return Table(scratch.new(torch.int32, tiles), scratch.new(torch.int32, tiles, rows))

    def _list_tiles(self, queues: Queues, table: Table) -> None:
        tiles, rows = table.pairs.shape
        list_tiles[tiles,](*queues, *table, self._wide, rows, **self._later, num_warps=1)

    def _route(
        self,
        given: Operands,
        scratch: Scratch,
        staged: Staged | None,
        queues: Queues = _NO_QUEUES,
        id_form: dispatch.IdForm = "plain",
    ) -> tuple[Tensor, Tensor]:
        """Return each pair's local id and weight."""
        spec, batch = self._spec, given.batch
        x = batch.x
        ids = scratch.lasting(torch.int32, len(x) * spec.routing.top_k)
        weights = scratch.lasting(torch.float32, len(ids))
        form, x_out, x_scale_out, planes = staged or (None, None, None, 1)
        if x_out is None or x_out is x:
            helpers = 0
        else:
            helpers = 1 if form == "fp8 by token" else parts(spec.hidden, BLOCK * QUANTIZE_BLOCKS)
        dispatch.route_and_stage[len(x) * (1 + helpers),](
            *select_experts.inputs(spec, given.tensors, batch),
            *(ids, weights, *queues, helpers, *input_arguments(batch), x_out, x_scale_out),
            **select_experts.constants(spec, batch),
            HIDDEN=spec.hidden,
            GROUPS=BLOCK * QUANTIZE_BLOCKS // self._group,
            PLANES=planes,
            GROUP=self._group,
            INPUT_FORM=form,
            ID_FORM=id_form,
            **(self._first if queues is _NO_QUEUES else self._later),
            num_warps=1,
        )
        return ids, weights

    def _sum(
        self,
        given: Operands,
        results: Tensor,
        ids: Tensor,
        weights: Tensor,
        in_l2: bool = False,
        is_sorted: bool = False,
    ) -> None:
        spec, routing, out = self._spec, self._spec.routing, given.out
        finalize.weighted_sum[len(out) * parts(spec.hidden, SUM_WIDTH),](
            *(results, ids, weights, given.terms.down_bias, *address_and_type(out)),
            *(routing.top_k, power_of_two(routing.top_k), routing.weight_on_input),
            *(spec.hidden, SUM_WIDTH, in_l2, is_sorted),
            **self._later,
            maxnreg=64,  # Left to itself, ptxas takes 32, and has only two loads under way.
        )

    def _values_and_groups(self, matrix: Projection) -> tuple[Tensor, Tensor | None]:
        """FP4 values go as words of eight. Only a microscaled format has groups, with bytes."""
        format = self._spec.format
        if not format.is_microscaled or matrix.scale is None:
            return matrix.values, None
        values = matrix.values.view(torch.int32) if format.element == "e2m1" else matrix.values
        return values, matrix.scale.view(torch.uint8)


def input_arguments(batch: Batch) -> tuple[int, ...]:
    """The input's address and type, and its scale's address and strides."""
    x, scale = batch[:2]
    return *address_and_type(x), 0 if scale is None else scale.data_ptr(), *broadcast_strides(scale)


def broadcast_strides(scale: Tensor | None) -> tuple[int, ...]:
    if scale is None:
        return 0, 0
    return tuple(step * (size > 1) for size, step in zip(scale.shape, scale.stride(), strict=True))
