"""Lives the lives of `vllm_life.py` on vLLM's CUDA path, on one rank or on two.

python -m tests.engines.run_vllm_life JOB.json
Two ranks are data parallel, with their experts split between them.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.engines import (
    claimed_gpu,
    flashinfer_kernels,
    machine,
    triton_kernels,
    vllm_operations,
    vllm_ranks,
)

JOB = json.loads(Path(sys.argv[1]).read_text())
FOLDER, ON_A_GPU = Path(JOB["folder"]), JOB["level"] == "hopper"


def config_for(rank, eplb):
    from vllm.config import EPLBConfig, KernelConfig, ParallelConfig, VllmConfig

    options = {"data_parallel_size": JOB["ranks"], "data_parallel_rank": rank}
    options |= {"enable_expert_parallel": JOB["ranks"] > 1, "enable_eplb": bool(eplb)}
    if eplb:
        options["eplb_config"] = EPLBConfig(
            window_size=1,
            num_redundant_experts=vllm_life.REDUNDANT,
            use_async=eplb == "async",
            communicator="torch_gloo",
        )
    return VllmConfig(
        kernel_config=KernelConfig(moe_backend="fi_compat"),
        parallel_config=ParallelConfig(**options),
    )


def main(rank):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    device, outcomes = torch.device("cuda:0" if ON_A_GPU else "cpu"), []
    torch.distributed.init_process_group(
        "gloo", (FOLDER / "store").as_uri(), world_size=JOB["ranks"], rank=rank
    )
    init_workspace_manager(device)
    with set_current_vllm_config(config_for(rank, "sync" * (JOB["ranks"] > 1))):
        distributed.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
        distributed.initialize_model_parallel(1, 1)
    for each in JOB["lives"]:
        print(each, flush=True)
        config, kind = config_for(rank, each["eplb"]), vllm_life.KINDS[each["kind"]]
        os.environ["FI_COMPAT_BACKEND"] = each["backend"]
        with set_current_vllm_config(config), torch.no_grad():
            life = vllm_life.Life(kind, each["seed"], config, device, FOLDER)
            life.live(JOB["rounds"])
        outcomes.append(each | {"backend": life.backend, "done": life.done, "worst": life.worst})
    (FOLDER / f"rank-{rank}.json").write_text(json.dumps(outcomes))


machine.provide_flashinfer(JOB["flashinfer"], JOB["level"])
if not ON_A_GPU:
    triton_kernels.install()
    claimed_gpu.claim("b200", JOB["ranks"])
    flashinfer_kernels.install()
    vllm_operations.install()
    vllm_ranks.install()
from vllm.plugins import load_general_plugins  # noqa: E402

load_general_plugins()
from tests.engines import vllm_life  # noqa: E402

if not ON_A_GPU:
    torch.cuda.CUDAGraph = vllm_life.GraphOnACpu
# EPLB's policy runs in its thread, since a process for it would import all of this again.
mock.patch("vllm.distributed.eplb.async_worker.EplbPolicyProcess", return_value=None).start()
fork = multiprocessing.get_context("fork")
others = [fork.Process(target=main, args=[rank], daemon=True) for rank in range(1, JOB["ranks"])]
for process in others:
    process.start()
main(0)
for process in others:
    process.join()
