"""Starts `vllm serve` on a small model, with options for its size and none for its kernels."""

import contextlib
import json

from packaging.version import Version

from tests.engines import servers

PROMPTS = [list(range(7, 39)), list(range(100, 116))]
STEPS = 5
_SIZES = {"--max-model-len": 64, "--max-num-batched-tokens": 64, "--max-num-seqs": 4}
_FIRST_WITH_A_NEW_RUNNER = Version("0.35.0")


def _options(engine, level):
    options = {**_SIZES, "--kv-cache-memory-bytes": 2**26}
    if level == "hopper":
        return options | {"--gpu-memory-utilization": 0.05}
    # A CPU has neither vLLM's compiled operations nor graphs, and compiles no kernel ahead.
    compilation = {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    if engine.release >= _FIRST_WITH_A_NEW_RUNNER:
        options["--kernel-config"] = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
    else:
        sizes = [1, *sorted(map(len, PROMPTS))]  # So that no batch is padded.
        compilation |= {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
    return options | {"--compilation-config": compilation}


@contextlib.contextmanager
def running(engine, environment, folder, *named):
    """`folder` holds the model. `named` are options that a user adds."""
    options = _options(engine, environment["RIG_LEVEL"])
    arguments = ["serve", folder, *(each for pair in options.items() for each in pair), *named]
    arguments += ["--skip-tokenizer-init"] * (not (folder / "tokenizer.json").exists())
    arguments = [json.dumps(each) if isinstance(each, dict) else each for each in arguments]
    with servers.running("serve_vllm", arguments, environment, folder) as server:
        yield server


def complete(server, prompt, rank=None):
    """Return the new tokens and their logprobs. Unlike a greedy choice, top-p takes the sampler."""
    request = {"prompt": prompt, "max_tokens": STEPS, "ignore_eos": True, "top_p": 0.001}
    request |= {"logprobs": 0, "return_tokens_as_token_ids": True, "return_token_ids": True}
    headers = None if rank is None else {"X-data-parallel-rank": str(rank)}
    (choice,) = server.ask("/v1/completions", request, headers)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]
