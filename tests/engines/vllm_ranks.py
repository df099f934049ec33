"""Lets vLLM's CUDA path have two ranks on a CPU. Only NCCL is replaced, by gloo."""

import torch
import wrapt
from torch import distributed


class _Gloo:
    """In place of vLLM's binding to NCCL."""

    disabled, nccl_version = False, 0

    def __init__(self, group, device):
        self._group, self.world_size, self.rank = group, group.size(), group.rank()

    def all_reduce(self, own):
        total = own.float().clone()
        distributed.all_reduce(total, group=self._group)
        return total.to(own.dtype)

    def all_gatherv(self, output, own, sizes=None):
        parts = [None] * self.world_size
        distributed.all_gather_object(parts, own.clone(), self._group)
        assert sizes is None or [len(each) for each in parts] == list(sizes)
        output.copy_(torch.cat(parts))

    def reduce_scatterv(self, output, own, sizes=None):
        output.copy_(self.all_reduce(own).split(sizes or len(output))[self.rank])

    def group_start(self):
        pass

    all_gather, reduce_scatter, group_end, destroy = (
        all_gatherv,
        reduce_scatterv,
        *[group_start] * 2,
    )


def _with_a_device_index(module):
    """EPLB's background thread wants to know which GPU it is on."""
    start = module.start_async_worker

    def start_async_worker(state, **options):
        state.device_index = 0
        return start(state, **options)

    module.start_async_worker = start_async_worker


def _set(**names):
    return lambda module: vars(module).update(names)


def install():
    for name, change in {
        "platforms.cuda": _set(_cuda_device_count_stateless=lambda _: torch.cuda.device_count()),
        "distributed.device_communicators.pynccl": _set(PyNcclCommunicator=_Gloo),
        "distributed.eplb.eplb_communicator": _set(PIN_MEMORY=False),
        "distributed.eplb.async_worker": _with_a_device_index,
    }.items():
        wrapt.register_post_import_hook(change, f"vllm.{name}")
