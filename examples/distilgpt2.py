"""Loads Hugging Face's distilgpt2 from its published weights, fine-tunes it, and samples from it.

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
END = TOKENS - 1
LENGTH, BATCH, STEPS = 64, 4, 20
PROMPTS, NEW_TOKENS = ["The for statement is used to", "A class"], 30


class Block(nf.nn.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.norms = nf.nn.LayerNorm(name="ln_1"), nf.nn.LayerNorm(name="ln_2")
        self.attention = nf.nn.MultiHeadAttention(HEADS, causal=True, name="attn")
        self.up = nf.nn.Dense(4 * WIDTH, name="mlp.c_fc")
        self.down = nf.nn.Dense(WIDTH, name="mlp.c_proj")

    def call(self, x, real, cache):
        y = self.attention(self.norms[0](x), key_mask=real, cache=cache)
        y, cache = (y, None) if cache is None else y
        x = x + y
        return x + self.down(nf.nn.gelu(self.up(self.norms[1](x)), approximate=True)), cache


class Gpt2(nf.nn.Layer):
    def __init__(self):
        super().__init__(name="transformer")
        self.tokens = nf.nn.Embedding(TOKENS, WIDTH, name="wte")
        self.positions = nf.nn.Embedding(POSITIONS, WIDTH, name="wpe")
        self.blocks = [Block(f"h.{i}") for i in range(BLOCKS)]
        self.norm = nf.nn.LayerNorm(name="ln_f")

    def call(self, ids, real=None, caches=None):
        """The logits at each position; or with `caches`, those at the last and the next caches."""
        length, after = nf.shape(ids)[1], []
        at = caches[0].positions(length if real is None else real) if caches else nf.arange(length)
        x = self.tokens(ids) + self.positions(at)
        for block, cache in zip(self.blocks, caches or [None] * BLOCKS, strict=True):
            x, cache = block(x, real, cache)
            after.append(cache)
        logits = self.norm(x[:, -1] if caches else x) @ self.tokens.weights.T
        return (logits, after) if caches else logits


def draw(logits):
    """A token from the 40 likeliest, at a temperature of 0.7."""
    largest, tokens = nf.top_k(logits, 40)
    return nf.take_along_axis(tokens, nf.random.categorical(largest / 0.7)[:, None], 1)[:, 0]


def generate(model, prompts, real, count, choose=draw):
    """The next `count` tokens after `prompts`, which are padded on the left where `real` is false.

    A text that has ended is filled with `END`, and the loop stops when all have ended.
    """
    batch = nf.shape(prompts)[0]
    empty = nf.nn.KeyValueCache.empty(batch, POSITIONS, HEADS, WIDTH // HEADS)
    logits, caches = model(prompts, real=real, caches=[empty] * BLOCKS)

    def goes_on(state):
        done, token, _, _ = state
        return (done < count) & (token != END).any()

    def add_token(state):
        done, token, text, caches = state
        logits, caches = model(token[:, None], caches=caches)
        token = nf.where(token == END, END, choose(logits))
        return done + 1, token, text.at[:, done].set(token), caches

    first = choose(logits)
    text = nf.full((batch, count), END, dtype="int64").at[:, 0].set(first)
    return nf.while_loop(goes_on, add_token, (1, first, text, caches))[2]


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
        model = Gpt2()
        loss = nf.mean(nf.nn.softmax_cross_entropy(model(batch[:, :-1]), batch[:, 1:]))
        train = nf.optimizers.AdamW(nf.optimizers.warmup(1e-4, 5)).minimize(loss)
        prompts, real = nf.placeholder("int64", [None, None]), nf.placeholder("bool", [None, None])
        texts = generate(model, prompts, real, NEW_TOKENS)

    with nf.Session(graph) as session:
        load(session)
        print(f"Held-out loss before: {session.run(loss, {batch: held_out}):.3f}")
        session.loop(train, STEPS)
        print(f"Held-out loss after: {session.run(loss, {batch: held_out}):.3f}")
        tokenizer.enable_padding(direction="left", pad_id=END)
        given = tokenizer.encode_batch(PROMPTS)
        feeds = {prompts: [x.ids for x in given], real: np.bool_([x.attention_mask for x in given])}
        for prompt, tokens in zip(PROMPTS, session.run(texts, feeds), strict=True):
            print(f"Sample: {prompt}{tokenizer.decode(tokens.tolist())}")


if __name__ == "__main__":
    main()
