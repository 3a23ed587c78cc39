"""Loads Hugging Face's distilgpt2 from its published weights, and fine-tunes it for a few steps.

It needs `pip install huggingface_hub tokenizers`, and downloads 350 MB once. The argument is a
UTF-8 file. By default the text is Python's own reference, which comes with its standard library.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import numflow as nf

REPOSITORY = "distilbert/distilgpt2"
TOKENS, POSITIONS, WIDTH, HEADS, BLOCKS = 50257, 1024, 768, 12, 6
LENGTH, BATCH, STEPS = 64, 4, 20


class Block(nf.nn.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.norms = nf.nn.LayerNorm(name="ln_1"), nf.nn.LayerNorm(name="ln_2")
        self.attention = nf.nn.MultiHeadAttention(HEADS, causal=True, name="attn")
        self.up = nf.nn.Dense(4 * WIDTH, name="mlp.c_fc")
        self.down = nf.nn.Dense(WIDTH, name="mlp.c_proj")

    def call(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.down(nf.nn.gelu(self.up(self.norms[1](x)), approximate=True))


class Gpt2(nf.nn.Layer):
    def __init__(self):
        super().__init__(name="transformer")
        self.tokens = nf.nn.Embedding(TOKENS, WIDTH, name="wte")
        self.positions = nf.nn.Embedding(POSITIONS, WIDTH, name="wpe")
        self.layers = [*(Block(f"h.{i}") for i in range(BLOCKS)), nf.nn.LayerNorm(name="ln_f")]

    def call(self, ids):
        x = self.tokens(ids) + self.positions(nf.cumsum(nf.ones(nf.shape(ids)[1], "int64")) - 1)
        for layer in self.layers:
            x = layer(x)
        return x @ self.tokens.weights.T


def rename(name):
    """From the file's `transformer.h.0.ln_1.weight` to our `transformer/h.0/ln_1/scale`."""
    if name.endswith(".attn.bias"):  # A causal mask, and no parameter.
        return None
    name = name.replace("attn.c_attn", "attn").replace("attn.c_proj", "attn.output")
    name = re.sub(r"weight$", "scale" if ".ln_" in name else "weights", name)
    return re.sub(r"(?<!\bh)(?<!mlp)\.", "/", name)


def load(session):
    session.restore(hf_hub_download(REPOSITORY, "model.safetensors"), rename=rename)


def main():
    text = Path(sys.argv[1]).read_text("utf-8") if len(sys.argv) > 1 else "".join(topics.values())
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    ids = np.array(tokenizer.encode(" ".join(text.split())).ids)
    if len(ids) < 20 * (LENGTH + 1):
        sys.exit(f"The text has {len(ids)} tokens, and needs {20 * (LENGTH + 1)}.")
    rows = ids[: len(ids) - len(ids) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    held_out, training = np.split(np.random.default_rng(0).permutation(rows), [16])

    with nf.Graph(seed=0) as graph:
        batch = nf.data.Dataset(training).repeat().batch(BATCH).next()
        loss = nf.mean(nf.nn.softmax_cross_entropy(Gpt2()(batch[:, :-1]), batch[:, 1:]))
        train = nf.optimizers.AdamW(nf.optimizers.warmup(1e-4, 5)).minimize(loss)

    with nf.Session(graph) as session:
        load(session)
        print(f"Held-out loss before: {session.run(loss, {batch: held_out}):.3f}")
        session.loop(train, STEPS)
        print(f"Held-out loss after: {session.run(loss, {batch: held_out}):.3f}")


if __name__ == "__main__":
    main()
