"""Everyday networks for text: a recurrent one, a decoder like Llama, and an encoder like BERT."""

from dataclasses import dataclass

import numpy as np

from workloads import LONG_STEPS, STEP
from workloads.layers import Network


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Network):
    """Predicts the next token at each position."""

    depth: int
    width: int
    context: int
    tokens: int

    def data(self, random):
        """Each token is a little above the last, so there is something to learn."""
        steps = random.integers(1, 9, (16 * self.batch, self.context + 1))
        text = (steps.cumsum(1) % self.tokens).astype(np.int32)
        return text[:, :-1], text[:, 1:]


@dataclass(frozen=True, kw_only=True)
class Recurrent(LanguageModel):
    kind: str = "lstm"  # Or "gru".

    def loss(self, layers, ids, labels):
        h = layers.embedding(ids, self.tokens, self.width)
        for _ in range(self.depth):
            h = layers.recurrent(h, self.kind, self.width, self.width)
        return layers.cross_entropy(layers.dense(h, self.width, self.tokens), labels)

    def pytorch_layout(self, parameters):
        """The matrices after the embedding are (out, in) in memory."""
        return [parameters[0], *(p.t().contiguous().t() for p in parameters[1:])]


@dataclass(frozen=True, kw_only=True)
class Llama(LanguageModel):
    """Rotary positions, grouped heads, RMS norms before each branch, and SwiGLU."""

    heads: int
    key_heads: int
    hidden: int

    def loss(self, layers, ids, labels):
        n, form = self.width, {"bias": False, "causal": True, "rotary": True}
        h = layers.embedding(ids, self.tokens, n)
        for _ in range(self.depth):
            h = h + layers.attention(layers.rms_norm(h, n), n, self.heads, self.key_heads, **form)
            y = layers.rms_norm(h, n)
            gate, up = (layers.dense(y, n, self.hidden, False) for _ in range(2))
            h = h + layers.dense(layers.silu(gate) * up, self.hidden, n, False)
        logits = layers.dense(layers.rms_norm(h, n), n, self.tokens, False)
        return layers.cross_entropy(logits, labels)


@dataclass(frozen=True, kw_only=True)
class Encoder(LanguageModel):
    """Sorts texts into two classes. A text fills from half to all of its row; 0 is padding."""

    heads: int

    def data(self, random):
        ids = random.integers(1, self.tokens, (16 * self.batch, self.context), np.int32)
        lengths = random.integers(self.context // 2, self.context + 1, (len(ids), 1))
        return ids * (np.arange(self.context) < lengths), ids[:, 0] % 2

    def loss(self, layers, ids, labels):
        n, form = self.width, {"bias": True, "causal": False, "rotary": False, "key_mask": ids != 0}
        h = layers.positions(layers.embedding(ids, self.tokens, n), self.context, n)
        h = layers.dropout(layers.layer_norm(h, n))
        for _ in range(self.depth):
            y = layers.attention(h, n, self.heads, self.heads, **form)
            h = layers.layer_norm(h + layers.dropout(y), n)
            y = layers.dense(layers.gelu(layers.dense(h, n, 4 * n)), 4 * n, n)
            h = layers.layer_norm(h + layers.dropout(y), n)
        return layers.cross_entropy(layers.dense(layers.first_position(h), n, 2), labels)


WORKLOADS = {
    "lstm": Recurrent(
        depth=2, width=256, context=80, tokens=65, batch=32, targets={STEP: (1.25, 1.75)},
        **LONG_STEPS,
    ),
    "llama": Llama(
        depth=4, width=256, heads=8, key_heads=2, hidden=688, context=2048, tokens=8000, batch=1,
        targets={STEP: (1.25, 1.75)}, **LONG_STEPS,
    ),
    "encoder": Encoder(
        depth=6, width=384, heads=12, dropout=0.1, context=128, tokens=30000, batch=16,
        targets={STEP: (1.25, 1.5)}, **LONG_STEPS,
    ),
}  # fmt: skip
