"""Starts SGLang's server on a small model, with options for its size and none for its kernels."""

import contextlib

from tests.engines import servers

PROMPTS = [list(range(7, 39)), list(range(100, 116))]
STEPS = 5
TOKENS = sum(len(prompt) + STEPS - 1 for prompt in PROMPTS)
OPTIONS = (
    *("--context-length", 128, "--max-total-tokens", 1024, "--max-running-requests", 2),
    *("--max-mamba-cache-size", 16, "--chunked-prefill-size", 128),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--skip-tokenizer-init"),
)


@contextlib.contextmanager
def running(environment, folder, *named):
    """`folder` holds the model. `named` are options that a user adds."""
    arguments = "--model-path", folder, *OPTIONS, *named
    with servers.running("serve_sglang", arguments, environment, folder) as server:
        yield server


def complete(server, prompt):
    """Return the new tokens, and the logprob of each. Top-p makes SGLang take its sampler."""
    sampling = {"max_new_tokens": STEPS, "ignore_eos": True, "top_p": 0.9}
    request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    logprobs, tokens, _ = zip(
        *server.ask("/generate", request)["meta_info"]["output_token_logprobs"], strict=True
    )
    return list(tokens), list(logprobs)
