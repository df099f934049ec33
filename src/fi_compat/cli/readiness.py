"""Foresees what the load would do here: the plan, less the backends that trying would rule out."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from fi_compat import features, plan
from fi_compat.backends import variables
from fi_compat.backends.registry import BACKENDS
from fi_compat.cli import cubins, drop_in
from fi_compat.errors import InputError
from fi_compat.features import Features
from fi_compat.plan import Choice
from fi_compat.probing import caches, compilers, files, imports, installation, pytorch
from fi_compat.spec import LayerSpec, gpus
from fi_compat.spec.gpus import Gpu

Way = tuple[str, str]
"""A backend and a routing, as `prepare` takes them."""
AUTO: Way = "auto", "auto"
_NOT_LOADED = (
    "FlashInfer's MoE module cannot be loaded until the installation's problems are mended"
)


class Readiness:
    """This machine is judged with the installed build. Another build brings only its own folder."""

    def __init__(
        self, build: Features, gpu: Gpu | None, offline: bool = False, ask_server: bool = False
    ) -> None:
        """`offline`: the image will have no network, whatever it has now."""
        self.build, self.is_installed = build, build is features.probe()
        self.gpu = gpu and self._with_triton(gpu)
        self._offline, self._ask_server = offline, ask_server
        self._problems = [*build.problems]
        self.remarks: list[str] = []
        """What the user should know of the verdict's reach. None of it is a finding."""
        self._judge_pytorch()
        self._import_problems = [*self._find_import_problems()]
        self._problems += self._import_problems
        self.drop_in_way = self._read_variables() if self.is_installed else AUTO

    @property
    def problems(self) -> list[str]:
        """Those of FlashInfer's module are here once a plan has wanted it."""
        return [*dict.fromkeys(self._problems)]

    def plan(self, spec: LayerSpec, way: Way = AUTO) -> Choice:
        """What `prepare` would choose."""
        chosen = plan.choose(self.build, self.gpu, spec, *way)
        if chosen.backend and BACKENDS[chosen.backend].calls_flashinfer and self._module_problems:
            self._problems += self._module_problems
            failed = {(chosen.backend, who): _NOT_LOADED for who in plan.ROUTINGS}
            return plan.choose(self.build, self.gpu, spec, *way, failed)
        return chosen

    def drop_in_plan(self, spec: LayerSpec, way: Way | None = None) -> Choice | None:
        """What a drop-in call would get, by default as the variables steer it. None: no call."""
        layer, (backend, routing) = drop_in.layer_of(spec), way or self.drop_in_way
        if layer is None:
            return None
        return self.plan(layer, (backend, "auto" if layer.routing.score == "custom" else routing))

    def _with_triton(self, gpu: Gpu) -> Gpu:
        if not self.is_installed:
            beside = self.build.companions
            found = next((beside[name] for name in installation.TRITONS if name in beside), None)
            return gpus.with_triton_version(gpu, found) if "torch" in beside else gpu
        gpu = gpus.with_installed_triton(gpu) if gpu.triton else gpu
        lacks = "; ".join([*compilers.triton_objections(), *caches.triton_objections()])
        if gpu.triton and lacks:
            return dataclasses.replace(gpu, triton=False, no_triton_because=lacks)
        return gpu

    def _judge_pytorch(self) -> None:
        if self.is_installed:
            torch = pytorch.installed()
        elif "torch" in self.build.companions:
            torch = pytorch.of_version(self.build.companions["torch"])
        else:
            return
        problem = pytorch.problem(torch, self.gpu.capability if self.gpu else None)
        only_lacks_cuda = torch and not torch.has_cuda and not pytorch.problem(torch, None)
        if problem and only_lacks_cuda and self._is_on_trial():
            self.remarks.append(
                "PyTorch here is built without CUDA. That is let pass, since FlashInfer is not "
                "installed beside it but put on PYTHONPATH."
            )
        elif problem:
            self._problems.append(problem)

    def _is_on_trial(self) -> bool:
        """Is an unpacked build laid over this environment, as on a developer's machine?"""
        entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        folder = self.build.location or ""
        return folder in map(os.path.abspath, entries) and not Path(folder, "torch").exists()

    def _find_import_problems(self) -> Iterator[str]:
        if self.is_installed and self.build.status == "ok" and self.build.location:
            yield from imports.problems(Path(self.build.location))
            yield from compilers.import_problems()

    def _read_variables(self) -> Way:
        try:
            return variables.backend(), variables.routing(is_pre_routed=False)
        except InputError as error:
            self._problems.append(str(error))
            return AUTO

    @functools.cached_property
    def _module_problems(self) -> list[str]:
        if not (self.is_installed and self.build.location and self.gpu):
            return []
        source, version = files.load(Path(self.build.location)), self.build.version
        return [
            *self._import_problems,
            *installation.module_problems(source, version, self.gpu.capability[1]),
            *cubins.problems(source, version, self._offline, self._ask_server),
        ]
