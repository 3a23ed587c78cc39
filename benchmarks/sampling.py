"""Greedy sampling from distilgpt2 with a cache, against transformers on PyTorch.

It needs `torch` and `transformers`, and downloads the model. The peer is the faster of `generate`
and a plain loop over the model. All must give the same tokens. Each figure is the least of some
interleaved rounds. The time for a token leaves out the prompt, whose time is measured apart.

Targets: at least 1x for each case; and the time for a token grows with the prompt only by
attention's reading of the cache, which at the longest has a ninth of the weights' bytes.
"""

import argparse
import functools
import runpy
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from rich.console import Console
from rich.table import Table

import numflow as nf

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "distilgpt2.py"))
END = EXAMPLE["END"]
CASES = (1, 16), (1, 256), (1, 960), (8, 16)  # The batch, and the tokens of each prompt.


def numflow_sampler(counts):
    def choose(logits):  # Never the end token, so that all texts are as long.
        return logits[:, :END].argmax(-1)

    with nf.Graph(seed=0) as graph:
        model, ids = EXAMPLE["Gpt2"](), nf.placeholder("int64", [None, None])
        texts = {count: EXAMPLE["generate"](model, ids, None, count, choose) for count in counts}
    EXAMPLE["load"](session := nf.Session(graph))
    return lambda prompts, count: session.run(texts[count], {ids: prompts})


def generate(model, prompts, count):
    ids = torch.from_numpy(prompts)
    options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": END}
    with torch.inference_mode():
        texts = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return texts[:, -count:].numpy()


def loop(model, prompts, count):
    tokens, cache = [torch.from_numpy(prompts)], None
    with torch.inference_mode():
        for _ in range(count):
            result = model(tokens[-1], cache, logits_to_keep=1)
            tokens.append(result.logits[:, :, :END].argmax(-1))
            cache = result.past_key_values
    return torch.cat(tokens[1:], 1).numpy()


def race(samplers, prompts, counts, rounds):
    """For each sampler, the least seconds for each of `counts` tokens."""
    seconds, expected = np.full((len(samplers), len(counts)), np.inf), {}
    for _ in range(rounds):
        for i, j in np.ndindex(seconds.shape):
            start = time.perf_counter()
            tokens = samplers[i](prompts, counts[j])
            seconds[i, j] = min(seconds[i, j], time.perf_counter() - start)
            np.testing.assert_array_equal(tokens, expected.setdefault(j, tokens))
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    counts = 1, options.tokens
    model = transformers.GPT2LMHeadModel.from_pretrained(EXAMPLE["REPOSITORY"]).eval()
    samplers = numflow_sampler(counts), *(functools.partial(f, model) for f in (generate, loop))
    table = Table("batch", "prompt", "ms, prompt", "peer", "ms a token", "peer", "ratio in all")
    for shape in CASES:
        prompts = np.random.default_rng(0).integers(0, END, shape)
        seconds = race(samplers, prompts, counts, options.rounds)
        (first, whole), (their_first, their_whole) = seconds[0], seconds[1:].min(0)
        each = (whole - first) / (counts[1] - 1), (their_whole - their_first) / (counts[1] - 1)
        times = (f"{x * 1e3:.1f}" for x in (first, their_first, *each))
        table.add_row(*map(str, shape), *times, f"{their_whole / whole:.2f}x")
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
