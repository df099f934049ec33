"""A failure that passes costs no backend, and one that lasts is not waited for in every layer."""

import errno
import warnings

import pytest
import torch

import fi_compat as fc
from fi_compat import failures, fused_moe
from fi_compat.backends import precompile
from fi_compat.backends.registry import BACKENDS
from fi_compat.spec import gpus
from fi_compat.versions import library
from tests.support import problems

WEIGHTS = problems.experts(4, 128, 128).weights()
OFFLINE = ConnectionError("no route to the artifact server")
FULL_GPU = [
    torch.cuda.OutOfMemoryError("Tried to allocate 2.00 MiB"),
    RuntimeError("CUDA answered CUDA_ERROR_OUT_OF_MEMORY."),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
]


class Slow:
    """Work that takes a minute to raise `error`, as many `times` as are left."""

    def __init__(self):
        self.error, self.times, self.waited, self.now = OFFLINE, 0, 0, 0

    def __call__(self, *_):
        if self.times:
            self.times, self.waited, self.now = self.times - 1, self.waited + 1, self.now + 60
            raise self.error


@pytest.fixture
def slow(monkeypatch):
    work = Slow()
    monkeypatch.setattr(failures, "monotonic", lambda: work.now)
    return work


@pytest.fixture
def prepare(slow, monkeypatch):
    pytest.importorskip("triton")
    warnings.filterwarnings("ignore", "Block FP8 on Hopper takes slower kernels")
    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("h100"))
    monkeypatch.setattr(precompile, "compile_all", slow)
    return lambda: fc.prepare(WEIGHTS, fc.SoftmaxRouter(2), self_check=False)


@pytest.fixture
def flashinfer_s_module(slow, monkeypatch):
    monkeypatch.setattr(library, "_search", lambda *_: slow)


@pytest.mark.parametrize("error", FULL_GPU, ids=str)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_full_gpu_is_raised_as_such_and_forgotten(prepare, slow, error, wrapped):
    slow.error, slow.times = error, 3
    if wrapped:
        slow.error = fc.UnsupportedError("FlashInfer cannot be imported")
        slow.error.__cause__ = error
    for _ in range(3):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            prepare()
    assert prepare().plan.backend == "triton"


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    ],
)
def test_a_full_host_is_raised_as_such_and_forgotten(prepare, slow, error):
    slow.error, slow.times = error, 1
    with pytest.raises(MemoryError):
        prepare()
    assert prepare().plan.backend == "triton"


@pytest.mark.parametrize("error", [OFFLINE, OSError(errno.ENOSPC, "No space left on device")])
def test_a_single_failure_does_not_cost_even_that_layer_its_backend(prepare, slow, error):
    for waited in (1, 2):
        slow.error, slow.times = error, 1
        assert (prepare().plan.backend, slow.waited) == ("triton", waited)


@pytest.mark.parametrize("end", ["time", "replan"])
def test_a_lasting_failure_is_waited_for_twice_and_does_not_stand_for_ever(prepare, slow, end):
    slow.error = RuntimeError("out of resource: shared memory, Required: 1, Hardware limit: 0")
    slow.times = 1000
    for _ in range(48):
        slow.now += 5
        with pytest.raises(fc.UnsupportedError, match=r"shared memory.*replan\(\)"):
            prepare()
    assert slow.waited == 2
    slow.times = 0
    if end == "time":
        slow.now += 600
    else:
        fused_moe.replan()
    assert prepare().plan.backend == "triton"


def test_values_that_a_backend_refuses_cost_only_their_layer(prepare, slow, monkeypatch):
    slow.error, slow.times = fc.InputError("input_scale is 0."), 1
    with monkeypatch.context() as unfit:
        unfit.setattr(BACKENDS["triton"], "load", slow)
        with pytest.raises(fc.UnsupportedError, match="input_scale is 0"):
            prepare()
    assert prepare().plan.backend == "triton"


@pytest.mark.usefixtures("flashinfer_s_module")
@pytest.mark.parametrize("end", ["time", "replan"])
def test_flashinfer_s_module_is_fetched_again(slow, end):
    slow.times = 1000
    for _ in range(48):
        with pytest.raises(fc.UnsupportedError, match="no route"):
            library.load_module()
    assert slow.waited == 2
    if end == "time":
        slow.now += 600
    else:
        fused_moe.replan()
    with pytest.raises(fc.UnsupportedError, match="no route"):
        library.load_module()
    assert slow.waited == 3


@pytest.mark.usefixtures("flashinfer_s_module")
def test_a_full_gpu_is_not_held_against_flashinfer_s_module(slow):
    slow.error, slow.times = FULL_GPU[3], 3
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"^CUDA error"):
            library.load_module()
    library.load_module()
