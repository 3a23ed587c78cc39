"""Trains a small transformer on the characters of a text, and writes some more of it.

By default the text is Python's own reference, which comes with its standard library. Run it again
with the same folder, and it goes on from the newest checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import numflow as nf

CONTEXT, WIDTH, HEADS, BLOCKS = 64, 128, 4, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file")
parser.add_argument("--steps", type=int, default=1000, help="updates, each of two batches")
parser.add_argument("--checkpoints", default="char_transformer.checkpoints", help="a folder")
options = parser.parse_args()

# The reference repeats many paragraphs, which would put training text among what is held out.
reference = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
text = options.text.read_text("utf-8") if options.text else reference
if len(text) <= 20 * CONTEXT:
    parser.error(f"the text must have more than {20 * CONTEXT} characters")
alphabet, codes = np.unique(np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True)
windows = np.lib.stride_tricks.sliding_window_view(codes.astype(np.int32), CONTEXT + 1)
cut = len(windows) * 19 // 20
training = nf.data.Dataset(windows[: cut - CONTEXT : 7]).shuffle().repeat().batch(12)
held_out = nf.data.Dataset(windows[cut::CONTEXT]).batch(12)


class Block(nf.nn.Layer):
    def __init__(self):
        super().__init__()
        small = {"weight_initializer": nf.nn.initializers.normal(0.02)}
        attention = nf.nn.MultiHeadAttention(HEADS, causal=True, **small)
        up, down = nf.nn.Dense(4 * WIDTH, **small), nf.nn.Dense(WIDTH, **small)
        self.attend = nf.nn.Sequential(nf.nn.LayerNorm(), attention)
        self.think = nf.nn.Sequential(nf.nn.LayerNorm(), up, nf.nn.gelu, down)

    def call(self, x):
        x = x + self.attend(x)
        return x + self.think(x)


class Transformer(nf.nn.Layer):
    def __init__(self):
        super().__init__()
        self.characters = nf.nn.Embedding(len(alphabet), WIDTH)
        self.positions = nf.nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nf.nn.Sequential(*(Block() for _ in range(BLOCKS)), nf.nn.LayerNorm())

    def call(self, ids):
        x = self.blocks(self.characters(ids) + self.positions(np.arange(CONTEXT)))
        return x @ self.characters.weights.T


def loss_on(batch):
    return nf.mean(nf.nn.softmax_cross_entropy(model(batch[:, :-1]), batch[:, 1:]))


with nf.Graph(seed=0) as graph:
    model = Transformer()
    loss, held_out_loss = loss_on(training.next()), loss_on(held_out.next())
    rate = nf.optimizers.warmup(nf.optimizers.cosine_decay(3e-3, options.steps), 50)
    adamw = nf.optimizers.AdamW(rate, 0.9, 0.99, decays=lambda w: w.ndim > 1, clip_norm=1.0)
    train = nf.optimizers.Accumulate(adamw, every=2).minimize(loss)

    # The largest logit, after Gumbel noise is added, is a sample of the softmax.
    recent = nf.placeholder("int32", [1, CONTEXT])
    noise = -nf.log(-nf.log(nf.random.uniform([len(alphabet)])))
    following = nf.argmax(model(recent)[0, -1] / 0.7 + noise)

every = nf.hooks.StepHookTrigger
hooks = [
    nf.hooks.StopAtStep(options.steps),
    nf.hooks.Evaluator({"held-out loss": held_out_loss}, every(250)),
    nf.hooks.CheckpointSaver(options.checkpoints, every(250), keep=2),
]
with nf.MonitoredSession(graph, hooks=hooks) as session:
    print(f"Made {session.loop(train)} updates.")
    written = list(windows[cut, :CONTEXT])
    for _ in range(300):
        written.append(session.run(following, {recent: [written[-CONTEXT:]]}))

print("".join(map(chr, alphabet[written])))
