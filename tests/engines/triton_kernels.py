"""Lets an engine's own Triton kernels run in Triton's interpreter."""

import inspect
import types
from unittest import mock

from tests.support import interpreter


def install():
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.runtime.autotuner import Autotuner

    interpreter.mend()
    _take_any_mask()
    _launch_as_a_gpu_does()
    _index_by_item()
    _claim_a_driver()
    # Nothing can be timed here, so each kernel takes its first configuration.
    Autotuner.run = _run_untuned
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda *args, **kwargs: None
    libdevice.log1p = lambda x: tl.log(1 + x)


def _take_any_mask():
    """The interpreter leaves some conditions as integers, and then refuses them as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    builder = InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def truth(mask):
        is_handle = isinstance(mask, TensorHandle)
        return TensorHandle(mask.data.astype(bool), mask.dtype) if is_handle else mask

    builder.create_masked_load = lambda self, at, mask, *rest: load(self, at, truth(mask), *rest)
    builder.create_masked_store = lambda self, at, value, mask, *rest: store(
        self, at, value, truth(mask), *rest
    )
    atomic = builder.create_atomic_rmw
    builder.create_atomic_rmw = lambda self, kind, at, value, mask, *rest: atomic(
        self, kind, at, value, truth(mask), *rest
    )


def _launch_as_a_gpu_does():
    """There a grid's function sees tensors, not pointers, and a loop's index can be converted."""
    import triton.language as tl
    from triton.runtime.interpreter import GridExecutor

    class Index(int):
        def to(self, dtype):
            return tl.full([], int(self), dtype)

    launch = GridExecutor.__call__

    def as_on_a_gpu(self, *args, **kwargs):
        if callable(self.grid):
            bound = inspect.signature(self.fn).bind_partial(*args)
            bound.apply_defaults()
            self.grid = self.grid(bound.arguments | kwargs)
        self.fn.__globals__["range"] = lambda *ends: [*map(Index, range(*ends))]
        try:
            return launch(self, *args, **kwargs)
        finally:
            del self.fn.__globals__["range"]

    GridExecutor.__call__ = as_on_a_gpu


def _index_by_item():
    """Triton 3.6 takes int() of an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


def _claim_a_driver():
    from triton.runtime import driver

    claimed = mock.MagicMock()
    claimed.get_current_target.return_value = types.SimpleNamespace(backend="cuda", arch=100)
    claimed.utils.get_device_properties.return_value = {"max_shared_mem": 232448}
    driver.set_active(claimed)


def _run_untuned(tuner, *args, **kwargs):
    return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())
