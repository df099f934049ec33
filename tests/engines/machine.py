"""Gives an engine's process the rig's FlashInfer, and tells its MoE code of a B200."""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock

import wrapt

from tests.rig import releases, seams


def provide_flashinfer(version, level):
    """The engine does the importing, as in production. The list then holds the rig."""
    sys.path.insert(0, str(releases.release(version)))
    rigs = []
    seams.keep_offline()
    wrapt.register_post_import_hook(
        lambda flashinfer: rigs.append(seams.install(version, level)), "flashinfer"
    )
    return rigs


class Blackwell:
    """vLLM's platform object, with a B200's answers to the questions that choose a MoE kernel."""

    def __init__(self, platform):
        self._platform = platform

    def __getattr__(self, name):
        return getattr(self._platform, name)

    def is_cpu(self):
        return False

    def is_cuda(self):
        return True

    def is_cuda_alike(self):
        return True

    def is_device_capability(self, capability, device_id=0):
        return _number(capability) == 100

    def is_device_capability_family(self, capability, device_id=0):
        return capability // 10 == 10

    def has_device_capability(self, capability, device_id=0):
        return _number(capability) <= 100


def _number(capability):
    return capability if isinstance(capability, int) else 10 * capability[0] + capability[1]


def claim_blackwell(*modules):
    def claim(module):
        if hasattr(module, "current_platform"):
            module.current_platform = Blackwell(module.current_platform)

    for name in modules:
        wrapt.register_post_import_hook(claim, f"vllm.model_executor.layers.{name}")


class Unused(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets an engine import large packages that these runs never use."""

    def __init__(self, *packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=name)

        vars(module).update(__version__="0", __getattr__=anything)
