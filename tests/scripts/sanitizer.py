"""Runs the workarounds, the odd inputs and some random cases under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import pytest

from fi_compat.backends import precompile
from tests.kernels import activation_cases, duplicate_cases
from tests.kernels.hopper_cases import HOPPER_CASES, VARIANTS
from tests.rig.matrix import ROOT, Pin
from tests.support import cases
from tests.support.oracle import assert_right

SAMPLE = [
    *(model.but(tokens=n) for model in (cases.QWEN3, cases.CODER, cases.NEXT) for n in (1, 7, 300)),
    cases.NEXT.but(tokens=1100),
    cases.NEXT.but("pre-routed odd-ids", tokens=14),
    cases.NEXT.but("padding quantized out", tokens=14),
    cases.DEEPSEEK.but("padding", tokens=14),
    cases.KIMI,
    cases.SMALL.but("pre-routed odd-ids", tokens=2),
    cases.QWEN3.but("padding", share=(16, 16)),
    cases.SMALL.but("dead-experts", tokens=14),
    cases.SMALL.but("one-expert", tokens=300),
    cases.LITE.but(inner=176),
    cases.LLAMA4.but("padding", tokens=14),
]
AS_SERVED = [
    cases.SMALL.but(tokens=600, experts=8, inner=1024),
    *(cases.SMALL.but(tokens=300, format=format) for format in ("nvfp4", "mxfp8")),
]
"""These are replayed, with scratch tensors that share memory."""
_MOST_RANDOM_CASES = 8
# PyTorch's own kernels make the inputs and the oracle. Checking them too takes many times longer.
_OURS = "moe|gemm|perToken|_stage|_combine|clear|list_tiles|route_and|gate_up|down|weighted_sum"
_OURS += "|hopper_experts|sort_rows|merge_duplicates"


def assert_clean(tool, target, random_cases):
    """`target` is a FlashInfer version, or "triton"."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer on PATH")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "3", "--print-limit", "8"]
    if tool == "memcheck":  # initcheck must see every kernel's writes.
        command += ["--kernel-name", f"regex={_OURS}"]
    command += ["--report-api-errors", "no", "--show-backtrace", "no"]
    command += [sys.executable, "-m", "tests.scripts.sanitizer", target]
    # Each tensor in an allocation of its own, or an overrun would land unseen in PyTorch's pool.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    count = str(min(random_cases, _MOST_RANDOM_CASES))
    done = subprocess.run(
        [*command, count, tool], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def _to_cpu(tensor):
    return None if tensor is None else tensor.cpu()


def _with_unshared_scratch():
    """An overrun from one scratch tensor into the next would go unseen."""
    from fi_compat.kernels.common.replaying import Recordings
    from tests.kernels import unrecorded

    def run(recordings, launch, given, config):
        unrecorded.run(launch, given, config, unrecorded.Unshared(given.out))

    return mock.patch.object(Recordings, "run", run)


def _check(sample, backend):
    for case in sample:
        print(case, flush=True)
        assert_right(*cases.run(case, "cuda", backend=backend, self_check=False)[1:])


def main(target, random_cases, tool):
    from tests.support import oracle

    warnings.simplefilter("ignore")
    precompile.compile_all = lambda *args: None  # Each layer runs one batch.
    backend = "triton" if target == "triton" else "trtllm"
    sample = SAMPLE + [cases.random_case(seed, 300) for seed in range(int(random_cases))]
    if backend == "trtllm":
        from tests.rig import seams

        seams.install(target, "hopper")
        for format in filter(Pin(target).has, cases.ROW_SCALED_FORMATS):
            # FlashInfer requantises the per-channel buffer whole, unwritten padding rows included.
            if (format, tool) != ("per-channel", "initcheck"):
                sample += cases.row_scaled_cases(format, every=False)[1:3]
        sample.append(cases.ACTIVATION_CASE.but(format="mxfp4", activation=cases.GPT_OSS))
    else:
        sample += activation_cases.CASES
        sample += [case for case in HOPPER_CASES + VARIANTS if case.tokens <= 700]
    # The oracle's thousands of small launches are slow under the sanitizer, so it runs on the CPU.
    on_gpu = oracle.experts

    def on_cpu(x, gate_up, down, ids, weights, *rest):
        dense = (type(each)(*map(_to_cpu, vars(each).values())) for each in (gate_up, down))
        return on_gpu(x.cpu(), *dense, ids.cpu(), weights.cpu(), *rest).to(x.device)

    oracle.experts = on_cpu
    with _with_unshared_scratch():
        _check(sample, backend)
    if backend == "triton":
        _check(AS_SERVED, backend)
        duplicate_cases.check_merging("cuda")


if __name__ == "__main__":
    main(*sys.argv[1:])
