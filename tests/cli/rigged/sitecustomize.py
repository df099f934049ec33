"""With this folder on PYTHONPATH, the worker of `verify` starts inside the rig.

RIG is a version and a level. PLANT names defects to plant in the native module, each with the
number of experts of the layers that it strikes: `wrong=32 crash=48`.
"""

import ctypes
import os
import sys


def _spoil(kind, logits):
    import torch

    if kind == "tuned":  # Wrong only once the tuner has picked a kernel.
        from flashinfer.autotuner import AutoTuner

        return _spoil("wrong", logits) if AutoTuner.get().profiling_cache else logits
    if kind == "wrong":
        return logits.flip(1).contiguous()
    if kind == "raise":
        raise RuntimeError("planted")
    if logits.is_cuda:  # A failed device-side assertion, which ends the CUDA context.
        return logits[torch.full((len(logits),), 2**30, device=logits.device)]
    return ctypes.string_at(0)


def _install():
    import torch

    from tests.rig import seams

    rig = seams.install(*os.environ["RIG"].split())
    planted = (each.split("=") for each in os.environ.get("PLANT", "").split())
    kinds, real = {int(experts): kind for kind, experts in planted}, rig.native.module

    def spoil(value):
        """Only the caller's own logits have a column per expert, so a hand-over escapes."""
        is_matrix = isinstance(value, torch.Tensor) and value.ndim == 2
        kind = is_matrix and kinds.get(value.shape[1])
        return _spoil(kind, value) if kind else value

    class Spoiled:
        def __getattr__(self, name):
            function = getattr(real, name)
            return lambda *arguments: function(*map(spoil, arguments))

    if kinds:
        rig.native.module = Spoiled()


if any("fi_compat.cli.verify.worker" in argument for argument in sys.orig_argv):
    _install()
