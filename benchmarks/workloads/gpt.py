"""A small GPT: learned positions, norms before each branch, exact GELU and a tied embedding."""

from dataclasses import dataclass

import numpy as np

from workloads import ROWS, STEP, Workload

PER_BLOCK = 12  # A scale or weights, then a bias, for: norm, attention, output, norm, up, down.


@dataclass(frozen=True)
class Gpt(Workload):
    """The parameters are tokens, positions, those of each block, and those of the last norm."""

    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 64
    tokens: int = 65

    def arrays(self, random):
        def normal(*shape):
            return random.standard_normal(shape, np.float32) * 0.02

        def dense(before, after):
            return [normal(before, after), np.zeros(after, np.float32)]

        def norm():
            return [np.ones(n, np.float32), np.zeros(n, np.float32)]

        n = self.width
        # Each token is a little above the last, so there is something to learn.
        text = random.integers(1, 5, (ROWS, self.context + 1)).cumsum(1) % self.tokens
        parameters = [normal(self.tokens, n), normal(self.context, n)]
        for _ in range(self.layers):
            parameters += norm() + dense(n, 3 * n) + dense(n, n)
            parameters += norm() + dense(n, 4 * n) + dense(4 * n, n)
        return text[:, :-1].astype(np.int32), text[:, 1:].astype(np.int32), parameters + norm()

    def _blocks(self, parameters):
        for start in range(2, len(parameters) - 2, PER_BLOCK):
            yield [parameters[i : i + 2] for i in range(start, start + PER_BLOCK, 2)]

    def numflow(self, parameters, ids, labels):
        """The norms and biases start from their defaults, which are what `arrays` gives."""
        import numflow as nf

        def dense(weights):
            return nf.nn.Dense(weights.shape[1], weight_initializer=weights)

        embedding = nf.nn.Embedding(self.tokens, self.width, weight_initializer=parameters[0])
        h = embedding(ids) + nf.Variable(parameters[1])
        for _, (qkv, _), (output, _), _, (up, _), (down, _) in self._blocks(parameters):
            by_shape = {qkv.shape: qkv, output.shape: output}
            attention = nf.nn.MultiHeadAttention(
                self.heads, causal=True, weight_initializer=lambda shape, _, w=by_shape: w[shape]
            )
            h = h + attention(nf.nn.LayerNorm()(h))
            h = h + dense(down)(nf.nn.gelu(dense(up)(nf.nn.LayerNorm()(h))))
        logits = nf.nn.LayerNorm()(h) @ embedding.weights.T
        return nf.mean(nf.nn.softmax_cross_entropy(logits, labels))

    def pytorch(self, parameters, ids, labels, compiled):
        import torch
        from torch.nn import functional

        def norm(x, pair):
            return functional.layer_norm(x, (self.width,), *pair)

        def dense(x, pair):
            return torch.addmm(pair[1], x, pair[0])

        h = (functional.embedding(ids, parameters[0]) + parameters[1]).flatten(0, 1)
        for first, qkv, output, second, up, down in self._blocks(parameters):
            parts = dense(norm(h, first), qkv).view(*ids.shape, 3, self.heads, -1)
            q, k, v = (part.transpose(1, 2) for part in parts.unbind(2))
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            h = h + dense(mixed.transpose(1, 2).reshape(h.shape), output)
            h = h + dense(functional.gelu(dense(norm(h, second), up)), down)
        logits = norm(h, parameters[-2:]) @ parameters[0].T
        return functional.cross_entropy(logits, labels.flatten())

    def jax(self, parameters, ids, labels):
        import jax
        import optax

        def norm(x, pair):
            return jax.nn.standardize(x, epsilon=1e-5) * pair[0] + pair[1]

        def dense(x, pair):
            return x @ pair[0] + pair[1]

        h = (parameters[0][ids] + parameters[1]).reshape(-1, self.width)
        for first, qkv, output, second, up, down in self._blocks(parameters):
            parts = dense(norm(h, first), qkv).reshape(*ids.shape, 3, self.heads, -1)
            mixed = jax.nn.dot_product_attention(*jax.numpy.unstack(parts, axis=2), is_causal=True)
            h = h + dense(mixed.reshape(h.shape), output)
            h = h + dense(jax.nn.gelu(dense(norm(h, second), up), approximate=False), down)
        logits = norm(h, parameters[-2:]) @ parameters[0].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels.ravel()).mean()


WORKLOADS = {"gpt": Gpt(batch=12, chunk=4, checked_steps=3, targets={STEP: (1, 1.6)})}
