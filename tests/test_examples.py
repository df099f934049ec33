import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from tests.checkpoints import writing
from tests.support import problems

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_two_processes_sum_to_the_whole_layer(tmp_path):
    weights = problems.experts(4, 128, 128).weights()  # So the ranks share one block.
    writing.save(tmp_path, *writing.quantized(weights, "native"))
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    options = "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    done = subprocess.run(
        [*torchrun, *options, EXAMPLES / "tensor_parallel.py", tmp_path, "1"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "rank 1: BlockFp8Weights(experts 0 to 3 of 4" in done.stdout
    assert 0 < float(re.search(r"whole layer by (\S+)", done.stdout)[1]) < 0.005


def test_the_shared_expert_example_matches_transformers():
    with torch.random.fork_rng(devices=[]):
        assert runpy.run_path(str(EXAMPLES / "shared_expert.py"))["error"] < 0.08
