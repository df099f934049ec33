"""Gives an engine's process the rig's FlashInfer, and tells its MoE code of a GPU."""

import importlib.abc
import importlib.machinery
import os
import socket
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import wrapt

from tests.rig import cutlass_seams, releases, seams

PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
"""The variables that keep an engine on loopback, and from reporting its use."""

WITHOUT_A_GPU = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1", "VLLM_USE_DEEP_GEMM": "0"}


def provide_flashinfer(version, level):
    """The engine does the importing, as in production. The list then holds the rig."""
    sys.path.insert(0, str(releases.release(version)))
    rigs = []
    seams.keep_offline()

    def install(flashinfer):
        rigs.append(seams.install(version, level))
        if os.environ.get("RIG_GPU") == "h100" and level == "python":
            # Told of no GPU, fi_compat runs FP8 itself. On an H100 without Triton it passes it on.
            is_passed_on = os.environ.get("RIG_CUTLASS") == "flashinfer"
            cutlass_seams.install_model(version, cutlass_seams.H100 if is_passed_on else None)

    wrapt.register_post_import_hook(install, "flashinfer")
    if os.environ.get("FI_COMPAT_BACKEND") != "triton":
        choosing = "fi_compat.integrations.vllm.backend.eligibility"
        wrapt.register_post_import_hook(_import_flashinfer_for_a_layer, choosing)
    return rigs


def _import_flashinfer_for_a_layer(choosing):
    """Our own backend plans before it imports FlashInfer, and only the rig then claims a B200.

    A front end imports that backend too, but builds no layer.
    """
    real = choosing.method_for

    def method_for(*arguments):
        importlib.import_module("flashinfer")
        return real(*arguments)

    choosing.method_for = method_for


def leave_unsteered(part):
    """Have the plug-in believe that this one part fits, to show what its fallback prevents."""

    def change(judging):
        real = judging.Judge.finding

        def finding(judge, decision):
            found = real(judge, decision)
            return replace(found, uses=(), mismatches=()) if decision.part == part else found

        judging.Judge.finding = finding

    wrapt.register_post_import_hook(change, "fi_compat.engines.judging")


def meet_through_a_file(path):
    """torch's TCP store listens on every interface, whatever address vLLM gives it."""

    def change(module):
        module.get_distributed_init_method = lambda *args: path.as_uri()

    wrapt.register_post_import_hook(change, "vllm.utils.network_utils")


def keep_stores_on_loopback():
    """For a server, whose processes meet at a port that it chooses."""
    import torch.distributed

    class Store(torch.distributed.TCPStore):
        def __init__(self, host_name, port, world_size=None, is_master=False, *args, **options):
            if is_master and options.get("master_listen_fd") is None:
                own = socket.create_server(("127.0.0.1", port))
                port, options["multi_tenant"] = own.getsockname()[1], False
                options["master_listen_fd"] = own.detach()
            super().__init__(host_name, port, world_size, is_master, *args, **options)

    for module in ("torch.distributed", "torch.distributed.rendezvous"):
        sys.modules[module].TCPStore = Store


def spare_the_samplers():
    """On a GPU, warming them up compiles kernels that these runs never use."""

    def change(module):
        module.GPUModelRunner._dummy_sampler_run = lambda *args, **kwargs: None

    wrapt.register_post_import_hook(change, "vllm.v1.worker.gpu.model_runner")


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
        if any(f"{name}.".startswith(f"{each}.") for each in self._packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=name)

        vars(module).update(__version__="0", __getattr__=anything)
