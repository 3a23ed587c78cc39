"""The layers in JAX. Its batch norm is spared the running averages."""

import jax
import optax
from jax import lax
from jax import numpy as jnp

AXES = "NHWC", "HWIO", "NHWC"


class Layers:
    def __init__(self, parameters, dropout, key):
        self._parameters, self._rate, self._key = iter(parameters), dropout, key

    def _take(self):
        return next(self._parameters)

    relu, relu6, silu = map(staticmethod, (jax.nn.relu, jax.nn.relu6, jax.nn.silu))

    def gelu(self, x):
        return jax.nn.gelu(x, approximate=False)

    def dropout(self, x):
        if not self._rate:
            return x
        self._key, key = jax.random.split(self._key)
        return jnp.where(jax.random.bernoulli(key, self._rate, x.shape), 0, x / (1 - self._rate))

    def dense(self, x, inputs, outputs, bias=True):
        y = x.reshape(-1, x.shape[-1]) @ self._take()
        return (y + self._take() if bias else y).reshape(*x.shape[:-1], -1)

    def stacked_dense(self, x, members, inputs, outputs):
        return x @ self._take() + self._take()

    def images(self, x):
        return x

    def conv(self, x, inputs, outputs, size, stride=1, groups=1, bias=False):
        weights, padding = self._take(), [(size // 2, size // 2)] * 2
        if groups == inputs == outputs > 1:  # XLA's grouped convolution is slower than shifts.
            side, x = x.shape[1], jnp.pad(x, [(0, 0), *padding, (0, 0)])
            taps = ((i, j) for i in range(size) for j in range(size))
            y = sum(
                x[:, i : i + side : stride, j : j + side : stride] * weights[i, j, 0]
                for i, j in taps
            )
        else:
            y = lax.conv_general_dilated(
                x, weights, [stride] * 2, padding, None, None, AXES, groups
            )
        return y + self._take() if bias else y

    def conv_transpose(self, x, inputs, outputs):
        """The windows do not overlap, so this is a product, which multiplies no inserted zeros."""
        batch, height, width, _ = x.shape
        y = jnp.einsum("bhwc,ijfc->bhiwjf", x, self._take())
        return y.reshape(batch, 2 * height, 2 * width, outputs) + self._take()

    def max_pool(self, x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def global_pool(self, x):
        return x.mean((1, 2))

    def join(self, a, b):
        return jnp.concatenate([a, b], -1)

    def batch_norm(self, x, width):
        return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5) * self._take() + self._take()

    def group_norm(self, x, width, groups):
        y = jax.nn.standardize(x.reshape(len(x), -1, groups, width // groups), (1, 3), epsilon=1e-5)
        return y.reshape(x.shape) * self._take() + self._take()

    def layer_norm(self, x, width):
        return jax.nn.standardize(x, epsilon=1e-5) * self._take() + self._take()

    def rms_norm(self, x, width):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self._take()

    def embedding(self, ids, rows, width):
        return self._take()[ids]

    def sparse_embedding(self, ids, column, rows, width):
        return self._take()

    def positions(self, x, length, width):
        return x + self._take()

    def first_position(self, x):
        return x[:, 0]

    def attention(self, x, width, heads, key_heads, bias, causal, rotary, key_mask=None):
        (batch, length, _), size = x.shape, width // heads
        parts = self.dense(x, width, None, bias).reshape(batch, length, -1, size).swapaxes(1, 2)
        q, k, v = jnp.split(parts, [heads, heads + key_heads], 1)
        if rotary:
            angles = jnp.arange(length)[:, None] * 10000.0 ** (-jnp.arange(0, size, 2) / size)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            halves = jnp.split(q, 2, -1), jnp.split(k, 2, -1)
            q, k = (self.join(a * cos - b * sin, b * cos + a * sin) for a, b in halves)
        q = q.reshape(batch, key_heads, -1, length, size) * size**-0.5
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k)
        if causal:
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e30)
        if key_mask is not None:
            scores = jnp.where(key_mask[:, None, None, None], scores, -1e30)
        mixed = jnp.einsum("bhgqk,bhkd->bqhgd", self.dropout(jax.nn.softmax(scores)), v)
        return self.dense(mixed.reshape(x.shape), width, width, bias)

    def recurrent(self, x, kind, inputs, units):
        given = self.dense(x.swapaxes(0, 1), inputs, None)
        weights, bias, sigmoid = self._take(), self._take(), jax.nn.sigmoid

        def lstm(state, x):
            i, f, g, o = jnp.split(x + state[0] @ weights + bias, 4, -1)
            c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
            return (h := sigmoid(o) * jnp.tanh(c), c), h

        def gru(h, x):
            x, u = jnp.split(x, 3, -1), jnp.split(h @ weights + bias, 3, -1)
            n = jnp.tanh(x[2] + sigmoid(x[0] + u[0]) * u[2])
            return (h := n + sigmoid(x[1] + u[1]) * (h - n)), h

        zeros = jnp.zeros((len(x), units), x.dtype)
        cell, state = (lstm, (zeros, zeros)) if kind == "lstm" else (gru, zeros)
        return lax.scan(cell, state, given)[1].swapaxes(0, 1)

    def cross_entropy(self, logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def binary_cross_entropy(self, logits, labels):
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    def squared_error(self, y, labels):
        return jnp.square(y - labels).mean()
