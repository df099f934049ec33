"""What `rebind()` puts in the place of one of the installed build's trtllm functions.

It takes calls as that build did, and as the drop-in does. A call that fi_compat cannot run goes to
the build's own function, if `pass_through` can keep it clear of the known defects.
"""

import functools
import inspect
from collections.abc import Callable, Sequence

from torch.compiler import is_compiling

from fi_compat import features
from fi_compat.backends import registry
from fi_compat.errors import FiCompatError, InputError, WrongIfDirect
from fi_compat.fused_moe import compiled, layers, overrides, positional
from fi_compat.fused_moe.enums import ActivationType
from fi_compat.fused_moe.pass_through import PassingOn
from fi_compat.fused_moe.positional import Named
from fi_compat.versions.library import MoeFunction
from fi_compat.versions.trtllm import kernels


def standing_in(ours: Callable[..., layers.Result], theirs: MoeFunction) -> Callable[..., object]:
    """The result shows the signature of `theirs`, from which engines learn what a build can do."""
    build, passing_on = Build(ours, theirs), PassingOn(ours.__name__, theirs)

    @functools.wraps(theirs)
    def rebound(*args: object, **kwargs: object) -> object:
        if is_compiling():
            arguments = build.named(args, kwargs)
            if compiled.can_trace(arguments):
                return compiled.call(ours.__name__, arguments, rebound=True)
        elif known := overrides.current():
            args, kwargs = (), {**build.named(args, kwargs), **known}
        try:
            return build.run(args, kwargs)
        except FiCompatError as refusal:
            allowed = registry.allowed(layers.chosen_backend())
            may_use_flashinfer = any(each.calls_flashinfer for each in allowed)
            if isinstance(refusal, WrongIfDirect) or not may_use_flashinfer:
                raise
            if not build.takes(args, kwargs):
                raise
            return passing_on(build.as_it_reads(args, kwargs), refusal)

    return rebound


class Build:
    """Translates between one function of the installed build and ours."""

    def __init__(self, ours: Callable[..., object], theirs: MoeFunction) -> None:
        build, self._ours = features.probe(), inspect.unwrap(ours)
        self._reader, self._signature = positional.Reader(ours), inspect.signature(theirs)
        parameters = self._signature.parameters.values()
        self._order = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        known = inspect.signature(ours).parameters
        self._new_to_us = {p.name: p.default for p in parameters if p.name not in known}
        self._stable = len(self._reader.stable)
        if self._order[: self._stable] != self._reader.stable[: len(self._order)]:
            self._stable = 0
        self._renumbered = {
            number: ActivationType[name]
            for name, number in build.enums.get("ActivationType", {}).items()
            if ActivationType.__members__.get(name, number) != number and name != "InvalidType"
        }
        self._index_by_token = kernels.returns_index_by_token(build)

    def takes(self, args: Sequence[object], kwargs: Named) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def as_it_reads(self, args: Sequence[object], kwargs: Named) -> Named:
        return {**dict(zip(self._order, args, strict=False)), **kwargs}

    def run(self, args: Sequence[object], kwargs: Named) -> layers.Result:
        leading, call = (
            (args, kwargs) if len(args) <= self._stable else ((), self.named(args, kwargs))
        )
        call, newer = self.in_our_terms(call)
        for name in newer:
            raise InputError(f"{name} is new to fi_compat. Upgrade fi_compat, or leave it out.")
        result: layers.Result = self._ours(*leading, **call)
        is_triple = isinstance(result, list) and len(result) == 3
        if is_triple and self._index_by_token and self.takes(args, kwargs):
            result[2] = result[2].view(result[1].shape)
        return result

    def named(self, args: Sequence[object], kwargs: Named) -> Named:
        call = positional.named(self._order, args, kwargs)
        if call is None:
            return self._reader.read(args, kwargs)
        if not self._reader.fits(self._order, args, call):
            names = ", ".join(self._order[self._stable : len(args)])
            raise InputError(
                f"This build reads the last positional arguments as {names}, which their values "
                "do not fit. Pass them by keyword."
            )
        return call

    def in_our_terms(self, call: Named) -> tuple[Named, Named]:
        """Return the arguments that we know, and those of a newer build that ask for something."""
        activation, newer = call.get("activation_type"), {}
        if type(activation) is int and activation in self._renumbered:
            call = {**call, "activation_type": self._renumbered[activation]}
        if self._new_to_us:
            given, call = call, {k: each for k, each in call.items() if k not in self._new_to_us}
            for name in self._new_to_us.keys() & given.keys():
                value, default = given[name], self._new_to_us[name]
                is_plain = isinstance(value, int | float | str)
                if not (value is default or (is_plain and value == default)):
                    newer[name] = value
        return call, newer
