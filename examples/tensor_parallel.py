"""Runs one layer of a checkpoint across processes, and sums their outputs.

torchrun --nproc-per-node 2 examples/tensor_parallel.py FOLDER_OR_HUB_ID LAYER [EP_SIZE]
"""

import os
import sys

import torch
import torch.distributed as dist

import fi_compat as fc

source, index, ep_size = sys.argv[1], int(sys.argv[2]), int([*sys.argv, 1][3])
on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
dist.init_process_group("nccl" if on_gpus else "gloo")
tp_size, left_over = divmod(dist.get_world_size(), ep_size)
if left_over:
    sys.exit(f"EP_SIZE must divide the {dist.get_world_size()} processes")
ep_rank, tp_rank = divmod(dist.get_rank(), tp_size)

weights, router, gate = fc.load_layer(
    source, index, device=device, tp_rank=tp_rank, tp_size=tp_size, ep_rank=ep_rank, ep_size=ep_size
)
print(f"rank {dist.get_rank()}: {weights}\n", end="")
layer = fc.prepare(weights, router)

# Every rank sees the same tokens and routes them over all experts.
x = torch.randn(16, gate.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
logits = x.float() @ gate.T
y = fc.fp8_moe(x, layer, router_logits=logits).float()
dist.all_reduce(y)

if dist.get_rank() == 0:
    whole = fc.prepare(*fc.load_layer(source, index, device=device)[:2])
    expected = fc.fp8_moe(x, whole, router_logits=logits).float()
    print(f"the sum differs from the whole layer by {(y - expected).norm() / expected.norm():.5f}")
dist.destroy_process_group()
