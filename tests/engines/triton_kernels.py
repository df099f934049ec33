"""Lets an engine's own Triton kernels run in Triton's interpreter."""

from tests import interpreter


def install():
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.runtime.autotuner import Autotuner

    interpreter.mend()
    _take_any_mask()
    # Nothing can be timed here, so each kernel takes its first configuration.
    Autotuner.run = _run_untuned
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda *args, **kwargs: None
    libdevice.log1p = lambda x: tl.log(1 + x)


def _take_any_mask():
    """The interpreter leaves some conditions as integers, and then refuses them as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load = InterpreterBuilder.create_masked_load

    def masked_load(self, pointers, mask, *args):
        return load(self, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *args)

    InterpreterBuilder.create_masked_load = masked_load


def _run_untuned(tuner, *args, **kwargs):
    return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())
