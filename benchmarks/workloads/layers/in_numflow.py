"""The layers in numflow. Norms and biases start from their defaults, which are the given values."""

import numpy as np

import numflow as nf
from numflow import nn


class Layers:
    def __init__(self, parameters, dropout):
        self._parameters, self._rate = iter(parameters), dropout

    def _take(self, count):
        """The first of the next `count` parameters."""
        first, *_ = (next(self._parameters) for _ in range(count))
        return first

    relu, silu, gelu = map(staticmethod, (nn.relu, nn.silu, nn.gelu))

    def relu6(self, x):
        return nf.clip(x, 0, 6)

    def dropout(self, x):
        return nn.Dropout(self._rate)(x, training=True)

    def dense(self, x, inputs, outputs, bias=True):
        return nn.Dense(outputs, use_bias=bias, weight_initializer=self._take(1 + bias))(x)

    def stacked_dense(self, x, members, inputs, outputs):
        return x @ nf.Variable(self._take(1)) + nf.Variable(self._take(1))

    def images(self, x):
        return x

    def conv(self, x, inputs, outputs, size, stride=1, groups=1, bias=False):
        options = {"stride": stride, "padding": size // 2, "groups": groups, "use_bias": bias}
        return nn.Conv2D(outputs, size, weight_initializer=self._take(1 + bias), **options)(x)

    def conv_transpose(self, x, inputs, outputs):
        return nn.ConvTranspose2D(outputs, 2, stride=2, weight_initializer=self._take(2))(x)

    def max_pool(self, x):
        return nn.MaxPool2D(2)(x)

    def global_pool(self, x):
        return nn.GlobalAvgPool()(x)

    def join(self, a, b):
        return nf.concatenate([a, b], -1)

    def batch_norm(self, x, width):
        self._take(2)
        return nn.BatchNorm()(x, training=True)

    def group_norm(self, x, width, groups):
        self._take(2)
        return nn.GroupNorm(groups)(x)

    def layer_norm(self, x, width):
        self._take(2)
        return nn.LayerNorm()(x)

    def rms_norm(self, x, width):
        self._take(1)
        return nn.RMSNorm()(x)

    def embedding(self, ids, rows, width):
        return nn.Embedding(rows, width, weight_initializer=self._take(1))(ids)

    def sparse_embedding(self, ids, column, rows, width):
        table = nn.Embedding(rows, width, sparse=True, weight_initializer=self._take(1))
        return table(ids[:, column])

    def positions(self, x, length, width):
        return x + nf.Variable(self._take(1))

    def first_position(self, x):
        return x[:, 0]

    def attention(self, x, width, heads, key_heads, bias, causal, rotary, key_mask=None):
        inner, outer = self._take(1 + bias), self._take(1 + bias)
        if key_heads == heads and not rotary:
            by_shape = {inner.shape: inner, outer.shape: outer}
            layer = nn.MultiHeadAttention(
                heads,
                causal=causal,
                dropout=self._rate,
                use_bias=bias,
                weight_initializer=lambda shape, _: by_shape[shape],
            )
            return layer(x, key_mask=key_mask, training=True)
        length, size = x.shape[1], width // heads
        angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, size, 2) / size)
        cos, sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")

        def rotated(y):
            a, b = nf.split(y, 2, -1)
            return nf.concatenate([a * cos - b * sin, b * cos + a * sin], -1) if rotary else y

        q, k, v = (
            nf.transpose(
                nf.reshape(x @ w, (-1, length, key_heads, w.shape[1] // size // key_heads, size)),
                (0, 2, 3, 1, 4),
            )
            for w in nf.split(nf.Variable(inner), [width, width + key_heads * size], 1)
        )
        mixed = nn.dot_product_attention(rotated(q), rotated(k), v, causal=causal)
        mixed = nf.reshape(nf.transpose(mixed, (0, 3, 1, 2, 4)), nf.shape(x))
        return mixed @ nf.Variable(outer)

    def recurrent(self, x, kind, inputs, units):
        return {"lstm": nn.LSTM, "gru": nn.GRU}[kind](
            units,
            return_sequences=True,
            weight_initializer=self._take(2),
            recurrent_initializer=self._take(2),
            bias_initializer=0,
        )(x)

    def cross_entropy(self, logits, labels):
        return nf.mean(nn.softmax_cross_entropy(logits, labels))

    def binary_cross_entropy(self, logits, labels):
        return nf.mean(nn.sigmoid_cross_entropy(logits, labels))

    def squared_error(self, y, labels):
        return nf.mean(nf.square(y - labels))
