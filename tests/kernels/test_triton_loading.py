"""Compiling and loading kernels on a CPU: by several threads, and with failures that pass."""

import itertools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fi_compat as fc
from fi_compat.backends import precompile
from fi_compat.kernels.common import availability
from fi_compat.spec import gpus
from tests.support import cases, graphs

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")
FULL = "Triton Error [CUDA]: out of memory"

_LAUNCHER = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "__triton_launcher", NULL, -1};
PyMODINIT_FUNC PyInit___triton_launcher(void) {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "launch", %d);
  return module;
}
"""


def test_threads_keep_the_launchers_that_they_load(tmp_path, monkeypatch):
    """These are built and loaded as Triton 3.6 does its own. Each is read once all are loaded."""
    from triton.runtime.build import compile_module_from_src

    from fi_compat.kernels.common import language  # noqa: F401

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    together = threading.Barrier(2, timeout=60)

    def load(number):
        for _ in range(20):
            module = compile_module_from_src(_LAUNCHER % number, "__triton_launcher")
            together.wait()
            yield module.launch

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(set, map(load, (1, 2)))) == [{1}, {2}]
    sys.modules.pop("__triton_launcher")


@pytest.fixture
def loads(monkeypatch):
    """Triton really compiles. This mock stands for loading the result onto a GPU."""
    from triton.compiler import CompiledKernel

    from tests.kernels.without_gpu import with_driver_for

    monkeypatch.setattr(CompiledKernel, "_init_handles", load := mock.Mock())
    with with_driver_for(90):
        yield load


@pytest.fixture
def compile_one(loads):
    """For a kernel that this process has not compiled."""
    from fi_compat.kernels.common import compiling, language
    from fi_compat.spec.triton_trial import fill

    kernel = language.kernel()(fill.fn)

    def rehearse():
        for warps in (1, 2):
            kernel[1,](torch.empty(1), num_warps=warps, **language.FUSED)

    return lambda: compiling.instead_of_launching(rehearse, CPU)


def test_two_threads_prepare_at_once(compile_one, loads, monkeypatch):
    """The first compilation waits, to give the second thread the time to run into it."""
    real, is_compiling, is_done = triton.compiler.compile, threading.Event(), threading.Event()

    def slowly(*args, **kwargs):
        is_compiling.set()
        is_done.wait(0.3)
        return real(*args, **kwargs)

    monkeypatch.setattr(triton.compiler, "compile", compiler := mock.Mock(side_effect=slowly))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(compile_one)
        assert is_compiling.wait(60)
        compile_one()
        is_done.set()
        first.result()
    assert (compiler.call_count, loads.call_count) == (2, 4)


def test_a_failed_compilation_is_tried_again(compile_one, loads, monkeypatch):
    real = triton.compiler.compile
    compiler = mock.Mock(side_effect=OSError("No space left on device"))
    monkeypatch.setattr(triton.compiler, "compile", compiler)
    with pytest.raises(OSError, match="No space"):
        compile_one()
    compiler.side_effect = real
    compile_one()
    assert loads.call_count == 2


def test_a_full_gpu_at_load_is_out_of_memory(compile_one, loads):
    loads.side_effect = RuntimeError(FULL)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="empty_cache"):
        compile_one()


def test_a_full_gpu_at_a_launch_is_out_of_memory():
    from fi_compat.kernels.common.language import Kernel

    with pytest.raises(torch.cuda.OutOfMemoryError):
        Kernel(mock.Mock(**{"run.side_effect": RuntimeError(FULL)}))[1,]()


def test_a_failed_trial_is_not_remembered(monkeypatch):
    from fi_compat.spec import triton_trial

    answers = [RuntimeError(FULL), OSError("No space left on device"), None]
    monkeypatch.setattr(triton_trial, "fill", mock.Mock(**{"run.side_effect": answers}))
    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("h100"))
    monkeypatch.setattr(availability, "on_device", mock.MagicMock())
    monkeypatch.setattr(torch, "empty", mock.Mock())
    device = mock.Mock(type="cuda")
    with pytest.raises(torch.cuda.OutOfMemoryError):
        availability.hindrance(device)
    assert "No space" in availability.hindrance(device)
    assert availability.hindrance(device) is availability.hindrance(device) is None


def test_a_cpu_tensor_is_never_launched_by_its_address(monkeypatch):
    from fi_compat.kernels.common.language import Kernel

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    refusal = ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
    with pytest.raises(ValueError, match="cpu tensor"):
        Kernel(mock.Mock(**{"run.side_effect": refusal}))[1,](torch.empty(1))


@pytest.fixture
def hopper(monkeypatch):
    """`prepare` goes through its compilation, and lists the Triton kernels that it asks for."""
    from fi_compat.kernels.common import language, replaying
    from fi_compat.kernels.sm90 import driver, kernel
    from tests.kernels.without_gpu import compile_all

    def note(launch):
        parts.asked_for.add(f"{launch.function.__module__}.{launch.function.__name__}")
        return compiled

    compiled, parts = mock.MagicMock(), types.SimpleNamespace(asked_for=set())
    parts.compile_file = mock.Mock(return_value=(b"", ""))
    parts.Function, parts.tensor_map = mock.Mock(), mock.Mock(return_value=bytes(128))
    for name in ("compile_file", "Function", "tensor_map"):
        monkeypatch.setattr(driver, name, getattr(parts, name))
    monkeypatch.setattr(driver, "hindrance", lambda: None)
    monkeypatch.setattr(kernel, "loaded", kernel.Loaded)
    monkeypatch.setattr(kernel, "compiled", kernel.compiled.__wrapped__)
    monkeypatch.setattr(kernel.cache, "cached", lambda description, compile: compile())
    monkeypatch.setattr(driver, "compiler_version", lambda: (13, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", mock.MagicMock())
    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("h100"))
    monkeypatch.setattr(precompile, "compile_all", compile_all)
    monkeypatch.setattr(language.Launch, "compile", note)
    monkeypatch.setattr(replaying, "shared_by", lambda *layer: replaying.Recordings())
    return parts


def prepared():
    layer, batch = graphs.layer_for(cases.SMALL, "cpu", self_check=False)
    assert layer.plan.backend == "triton"
    return layer, batch


def has_portable_gemms(hopper):
    return any(name.endswith("grouped_gemm.gate_up") for name in hopper.asked_for)


@pytest.mark.parametrize("stage", ["compile_file", "Function", "tensor_map"])
def test_a_failure_of_the_hopper_kernel_costs_one_layer_that_kernel(hopper, stage):
    getattr(hopper, stage).side_effect = RuntimeError("planted")
    with pytest.warns(fc.FiCompatWarning, match="slower kernels.*planted"):
        prepared()
    assert has_portable_gemms(hopper)

    getattr(hopper, stage).side_effect = None
    hopper.asked_for.clear()
    prepared()
    assert not has_portable_gemms(hopper)


def test_a_call_in_which_the_hopper_kernel_fails_takes_the_portable_ones(hopper):
    layer, batch = prepared()
    launch = hopper.Function.return_value.launch
    launch.side_effect = RuntimeError("planted")
    with pytest.warns(fc.FiCompatWarning, match="slower kernels.*planted"):
        fc.fp8_moe(layer=layer, **batch(40, 0)[0])
    assert has_portable_gemms(hopper)
    fc.fp8_moe(layer=layer, **batch(40, 0)[0])
    assert launch.call_count == 1


def test_a_term_that_is_not_fp32_goes_to_the_portable_kernels(hopper, monkeypatch):
    from fi_compat.tensors import scale_factors

    terms = scale_factors.Terms(alpha=torch.ones(32, dtype=torch.bfloat16))
    monkeypatch.setattr(scale_factors, "terms", lambda *layer: terms)
    with pytest.warns(fc.FiCompatWarning, match="slower kernels.*bfloat16"):
        prepared()
    assert has_portable_gemms(hopper)


def test_a_full_gpu_does_not_cost_the_hopper_kernel(hopper):
    bindings = pytest.importorskip("cuda.bindings.driver")
    from fi_compat.kernels.sm90 import driver

    layer, batch = prepared()
    answer = (bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    hopper.Function.side_effect = lambda *args: driver._checked(answer)
    for attempt in (prepared, lambda: fc.fp8_moe(layer=layer, **batch(40, 0)[0])):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            attempt()
    hopper.Function.side_effect = None
    fc.fp8_moe(layer=layer, **batch(40, 0)[0])
    assert not has_portable_gemms(hopper)


def test_each_stride_of_a_tensor_map_spans_the_axis_before_it(hopper):
    """That is the rule in cuTensorMapEncodeTiled's documentation. The driver does not check it."""
    graphs.layer_for(cases.SMALL.but(experts=4, inner=1024), "cpu", self_check=False)
    all_axes = {call.args[1] for call in hopper.tensor_map.call_args_list}
    assert len(all_axes) == 4
    for axes in all_axes:
        for (size, stride, _), (_, following, _) in itertools.pairwise(axes):
            assert following >= size * stride
            assert following % stride == following % 16 == 0
