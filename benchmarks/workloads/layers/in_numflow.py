"""The layers in numflow. Norms and biases start from their defaults, which are the given values."""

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
        given = [self._take(1 + bias), self._take(1 + bias)]  # In the order that they are made.
        layer = nn.MultiHeadAttention(
            heads,
            key_heads=key_heads,
            causal=causal,
            rotary=rotary,
            dropout=self._rate,
            use_bias=bias,
            weight_initializer=lambda shape, dtype: given.pop(0),
        )
        return layer(x, key_mask=key_mask, training=True)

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
