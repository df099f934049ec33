"""transformers' own expert parallelism over fi_compat, on two CPU processes.

torchrun --standalone --nproc-per-node 2 -m tests.integrations.expert_parallel
"""

import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import fi_compat as fc
from fi_compat.integrations import transformers as integration
from tests.integrations.test_transformers import TOKENS, assert_same_files
from tests.support import oracle, tiny_models


@torch.no_grad()
def check(folder):
    def load(implementation="fi_compat", **sizes):
        parallel = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation=implementation, dtype=torch.float32, **parallel
        )

    whole = load()(TOKENS).logits
    for name in "all_reduce", "all_to_all":
        model = load(tp_size=2, ep_size=2, ep_implementation=name)
        assert len(integration.plans(model)) == 2
        assert oracle.relative_errors(model(TOKENS).logits, whole)[0] < 0.01
        model.save_pretrained(folder / name)
        dist.barrier()
        assert_same_files(folder, folder / name)

        model.set_experts_implementation("eager")
        assert oracle.relative_errors(model(TOKENS).logits, load("eager")(TOKENS).logits)[0] < 1e-4
    with pytest.raises(fc.FiCompatError, match="fsdp"):
        load(fsdp_size=2)


def main():
    dist.init_process_group("gloo")
    integration.register()
    warnings.simplefilter("error", fc.FiCompatWarning)
    with tempfile.TemporaryDirectory() as mine:
        shared = [mine]
        dist.broadcast_object_list(shared)
        tiny_models.build("qwen3_moe").float().save_pretrained(shared[0])
        dist.barrier()
        check(Path(shared[0]))
        dist.barrier()
    print(f"rank {dist.get_rank()} passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
