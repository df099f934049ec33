"""Makes Triton's interpreter compute as a GPU does, and quickly enough for tests."""

import ctypes
import dataclasses
import functools
import inspect

import numpy as np
import torch


def mend():
    """Triton picks its mode when it is imported, so set TRITON_INTERPRET before this."""
    _round_as_a_gpu_does()
    _compute_bf16_in_fp32()
    _add_libdevice_exp()
    _patch_once_a_launch()
    _skip_unused_overflow_tests()
    _launch_by_address()


def _round_as_a_gpu_does():
    """The interpreter's own conversions to FP8 and bf16 do not round to nearest."""
    import triton.language as tl
    from triton.runtime import interpreter

    types = {
        tl.float32: (torch.float32, np.int32),
        tl.float16: (torch.float16, np.int16),
        tl.bfloat16: (torch.bfloat16, np.int16),
        tl.float8e4nv: (torch.float8_e4m3fn, np.int8),
    }

    def convert(data, source, target, rounding):
        bits = np.ascontiguousarray(data).view(types[source][1]).copy()
        values = torch.from_numpy(bits).view(types[source][0]).float()
        values = values.clamp(-448, 448) if target == tl.float8e4nv else values
        integers = {np.int32: torch.int32, np.int16: torch.int16, np.int8: torch.int8}
        return values.to(types[target][0]).view(integers[types[target][1]]).numpy()

    interpreter._convert_float = convert


def _compute_bf16_in_fp32():
    """The interpreter keeps bf16 as integers, and would compute with those."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def is_bf16(value):
        return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16

    def widened(method, rounds):
        def in_fp32(self, *args):
            wide = [self.cast_impl(each, tl.float32) if is_bf16(each) else each for each in args]
            result = method(self, *wide)
            is_narrow = rounds and any(map(is_bf16, args)) and result.data.dtype == np.float32
            return self.cast_impl(result, tl.bfloat16) if is_narrow else result

        return in_fp32

    for name, rounds in (("binary_op", True), ("unary_op", True), ("create_dot", False)):
        setattr(InterpreterBuilder, name, widened(getattr(InterpreterBuilder, name), rounds))


def _add_libdevice_exp():
    import triton.language as tl
    from triton.language.extra import libdevice

    libdevice.exp = lambda values: tl.exp(values)  # The interpreter swaps tl.exp later.


def _patch_once_a_launch():
    """The interpreter patches the language at every call of a device function, which is slow."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = afresh


def _skip_unused_overflow_tests():
    """Outside debug mode the interpreter tests each integer sum, and throws the answer away."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _launch_by_address():
    """The interpreter has no compiled kernels, which take an address in place of a tensor."""
    from triton.runtime.interpreter import InterpretedFunction

    def warmup(function, *args, grid, **named):
        shown = dict(zip(function.arg_names, args, strict=False)) | named

        def launch(grid, *values, stream):
            pairs = zip(function.arg_names, values, strict=True)
            pointers = (_as_shown(shown.get(name), value) for name, value in pairs)
            function.run(*pointers, grid=grid, warmup=False)

        return _Compiled(launch)

    InterpretedFunction.warmup = warmup
    InterpretedFunction.signature = property(lambda function: inspect.signature(function.fn))


@dataclasses.dataclass
class _Compiled:
    launch: object

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid)


def _as_shown(shown, value):
    if not isinstance(shown, torch.Tensor):
        return value
    return torch.frombuffer((ctypes.c_byte * shown.itemsize).from_address(value), dtype=shown.dtype)
