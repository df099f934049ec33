"""Time per step of an installed CUDA vLLM, with its default MoE backend and with ours, in one run.

python -m benchmarks.vllm_steps [LAYERS [qwen3 | gpt-oss]]

The model is random, with the hidden size and the experts of Qwen3-30B in block FP8, or of
gpt-oss-20b in MXFP4. It goes through torch.compile, and every step is one CUDA graph. The engines
stay up, and take turns at going first. With the default of four layers, decoding waits for the
host, so a second engine with the default backend shows how far two processes differ by chance.
Each layer takes 0.6 GB of disk.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from tests.engines import machine, models

LAYERS = int(sys.argv[1]) if sys.argv[1:] else 4
MODELS = {
    "qwen3": replace(models.MODELS["qwen3"], hidden=2048, inner=768),
    "gpt-oss": replace(models.MODELS["gpt-oss"], hidden=2880, inner=2880),
}
MODEL = replace(MODELS[sys.argv[2] if sys.argv[2:] else "qwen3"], layers=LAYERS)
# By name: requests, the tokens of each one's prompt, and the tokens to generate.
LOADS = {f"decode, batch of {n}": (n, 8, 48) for n in (1, 8, 32, 128)}
LOADS |= {f"prefill, {512 * n} tokens": (n, 512, 1) for n in (1, 4, 16)}
BACKENDS, TURNS = {"default": "auto", "ours": "fi_compat", "control": "auto"}, 21
_GRAPH_SIZES = [1, 8, 32, 128, 512, 2048, 8192]
_engine, _replays = None, []


def start(folder, name):
    global _engine
    backend = BACKENDS[name]
    os.environ.update(machine.PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0")
    os.environ["FI_COMPAT_PLUGIN"] = "" if backend == "auto" else "backend"
    machine.meet_through_a_file(Path(folder, f"store-{name}"))
    machine.spare_the_samplers()
    from vllm import LLM

    _engine = LLM(
        folder,
        moe_backend=backend,
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=128,
        max_num_batched_tokens=8192,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2**28 * LAYERS,
        gpu_memory_utilization=0.1,
        enable_extensible_kv_cache=False,
        attention_backend="TRITON_ATTN",
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        compilation_config={"cudagraph_mode": "FULL", "cudagraph_capture_sizes": _GRAPH_SIZES},
    )
    _time_replays()
    for load in LOADS.values():
        generate(load, seed=TURNS)


def _time_replays():
    replay = torch.cuda.CUDAGraph.replay

    def timed(graph):
        _replays.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        _replays[-1][0].record()
        replay(graph)
        _replays[-1][1].record()

    torch.cuda.CUDAGraph.replay = timed


def generate(load, seed):
    """Return a step's microseconds in its graph, and on the clock."""
    from vllm import SamplingParams

    requests, length, steps = load
    random = torch.Generator().manual_seed(seed)
    prompts = torch.randint(models.VOCABULARY, (requests, length), generator=random).tolist()
    # Hot, since a random model would otherwise repeat one token, and so use few experts.
    sampling = SamplingParams(temperature=2, max_tokens=steps, ignore_eos=True, detokenize=False)
    _replays.clear()
    begin = time.perf_counter()
    _engine.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - begin
    assert len(_replays) == steps, f"{len(_replays)} graphs ran for {steps} steps"
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in _replays), 1e6 * seconds / steps


def one_turn(engines, load, seed):
    names, first = list(BACKENDS), seed % len(BACKENDS)
    order = names[first:] + names[:first]
    times = {name: engines[name].submit(generate, load, seed).result() for name in order}
    return [times[name] for name in BACKENDS]


def main():
    spawn = multiprocessing.get_context("spawn")
    engines = {name: ProcessPoolExecutor(1, spawn) for name in BACKENDS}
    with tempfile.TemporaryDirectory() as folder:
        models.write(MODEL, Path(folder))
        for started in [each.submit(start, folder, name) for name, each in engines.items()]:
            started.result()
    print(f"{torch.cuda.get_device_name()}, {MODEL.layers} layers, microseconds per step")
    print("| Step | Graph: default | ours | Clock: default | ours | Ratios: ours | control |")
    for name, load in LOADS.items():
        turns = [one_turn(engines, load, seed) for seed in range(TURNS)]
        medians = torch.tensor(turns)[:, :2].median(0).values.T.flatten().tolist()
        cells = [f"{each:.0f}" for each in medians]
        for other in (1, 2):
            quartiles = statistics.quantiles(turn[other][1] / turn[0][1] for turn in turns)
            cells.append(", ".join(f"{each:.3f}" for each in quartiles))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
