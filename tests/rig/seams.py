"""Puts one FlashInfer build into this process, with its native module replaced."""

import ctypes
import itertools
import os
import sys
import types
from dataclasses import dataclass

import pytest
import torch

from fi_compat.spec import gpus
from tests.rig import cutlass_seams, releases
from tests.rig.model import NativeModel
from tests.rig.native.build import build

ON_A_GPU = "hopper", "cutlass"


@dataclass
class Rig:
    version: str
    level: str
    native: "Spy | None"

    @property
    def device(self):
        return "cuda" if self.level in ON_A_GPU else "cpu"

    @property
    def computes(self):
        """At the launcher level no kernel runs, and outputs are uninitialised."""
        return self.level != "launcher"


class Spy:
    """Passes calls on to the native module and counts those that run a layer."""

    def __init__(self, module):
        self.module, self.calls, self.tactics_tried = module, 0, 0
        self.lists_every_tactic = False

    def __getattr__(self, name):
        def call(*arguments):
            self.calls += name.endswith("_moe")
            try:
                result = getattr(self.module, name)(*arguments)
            except RuntimeError as error:
                if "must be a CUDA tensor" in str(error) and not torch.cuda.is_available():
                    pytest.skip("this launcher takes that argument only on a GPU")
                raise
            if name == "trtllm_get_valid_moe_configs":
                return self._sampled(result)
            return result

        return call

    def _sampled(self, tactics):
        """Each tile size's first and last. Tuning hundreds on a stand-in shows little more."""
        if self.lists_every_tactic:
            return tactics
        by_tile = (list(each) for _, each in itertools.groupby(tactics, key=lambda pair: pair[0]))
        return [each for some in by_tile for each in some[:1] + some[1:][-1:]]


def keep_offline():
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(releases.CACHE / "workspace")
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    # Older builds do not read that variable. This address opens no socket.
    os.environ["FLASHINFER_CUBINS_REPOSITORY"] = "file:///offline/"


def install(version, level, for_timing=False):
    folder = releases.release(version)
    if level in ON_A_GPU and not torch.cuda.is_available():
        raise releases.Unavailable(f"the {level} level needs a Hopper GPU")
    keep_offline()
    sys.path.insert(0, str(folder))
    if level == "cutlass":
        cutlass_seams.install_real(version)
        return Rig(version, level, None)
    path = None if level == "python" else build(version, "timing" if for_timing else level)

    import tvm_ffi
    from flashinfer.fused_moe import core

    if level == "hopper":
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    native = Spy(tvm_ffi.load_module(str(path)) if path else NativeModel(version, folder))
    spec = types.SimpleNamespace(
        build_and_load=lambda: native,
        get_library_path=lambda: path,
        get_library_paths=lambda: [path],
    )
    core.gen_trtllm_gen_fused_moe_sm100_module = lambda *args, **kwargs: spec
    core.setup_cubin_loader = lambda path: None
    _claim_blackwell(on_cpu=level != "hopper")
    _tune_without_timing(native)
    return Rig(version, level, native)


def _claim_blackwell(on_cpu):
    answers = {"get_compute_capability": (10, 0), "device_support_pdl": True}
    imported = [each for name, each in sys.modules.items() if name.startswith("flashinfer")]
    for module in filter(None, imported):  # The plug-in hides a module as None.
        for name in answers.keys() & vars(module).keys():
            setattr(module, name, lambda device, answer=answers[name]: answer)
    if on_cpu:
        torch.cuda.current_device = lambda: 0
        torch.cuda.is_current_stream_capturing = lambda: False
    stand_in = gpus.Gpu("stand-in for a B200", (10, 0), triton=not on_cpu)
    gpus.of_device = lambda device: stand_in


def _tune_without_timing(native):
    """Run each tactic once. Timing needs a GPU and another module, and means nothing here."""
    from flashinfer.autotuner import AutoTuner

    def profile(tuner, runner, inputs, tactic, tuning_config=None, **arguments):
        arguments.pop("input_tensor_batches", None)
        native.tactics_tried += 1
        if not isinstance(native.module, NativeModel):
            runner(inputs, tactic=tactic, **arguments)
        return 1.0

    AutoTuner._profile_single_kernel = profile
    AutoTuner._prepare_input_tensors_with_batches = lambda tuner, inputs, *args, **kwargs: [inputs]
