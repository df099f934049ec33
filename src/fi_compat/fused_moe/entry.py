"""What every drop-in function does first: name its arguments, and notice torch.compile."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from torch.compiler import is_compiling

from fi_compat.fused_moe import compiled, overrides
from fi_compat.fused_moe.positional import Reader

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def drop_in(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    reader, name = Reader(function), function.__name__
    stable = len(reader.stable)
    by_name: Callable[..., Result] = function

    @functools.wraps(function)
    def entered(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not is_compiling():
            if known := overrides.current():  # Where a build lacks this function, engines call it.
                return by_name(**{**reader.read(args, kwargs), **known})
            if len(args) <= stable:
                return function(*args, **kwargs)
        arguments = reader.read(args, kwargs)
        if is_compiling() and compiled.can_trace(arguments):
            return cast(Result, compiled.call(name, arguments))
        return by_name(**arguments)

    return entered
