"""The layers in PyTorch. Its batch norm is spared the running averages."""

import torch
from torch.nn import functional


class Layers:
    def __init__(self, parameters, dropout):
        self._parameters, self._rate, self._taken = parameters, dropout, 0

    def _take(self, count):
        self._taken += count
        return self._parameters[self._taken - count : self._taken]

    def relu(self, x):
        return x.relu_()

    def relu6(self, x):
        return functional.relu6(x, inplace=True)

    def silu(self, x):
        return functional.silu(x)

    def gelu(self, x):
        return functional.gelu(x)

    def dropout(self, x):
        return functional.dropout(x, self._rate)

    def dense(self, x, inputs, outputs, bias=True):
        weights, *rest = self._take(1 + bias)
        return functional.linear(x, weights.T, *rest)

    def stacked_dense(self, x, members, inputs, outputs):
        weights, bias = self._take(2)
        return torch.baddbmm(bias, x.expand(members, -1, -1), weights)

    def images(self, x):
        return x.permute(0, 3, 1, 2)

    def conv(self, x, inputs, outputs, size, stride=1, groups=1, bias=False):
        weights = self._take(1 + bias)
        return functional.conv2d(x, *weights, stride=stride, padding=size // 2, groups=groups)

    def conv_transpose(self, x, inputs, outputs):
        return functional.conv_transpose2d(x, *self._take(2), stride=2)

    def max_pool(self, x):
        return functional.max_pool2d(x, 2)

    def global_pool(self, x):
        return x.mean((2, 3))

    def join(self, a, b):
        return torch.cat([a, b], 1)

    def batch_norm(self, x, width):
        return functional.batch_norm(x, None, None, *self._take(2), training=True)

    def group_norm(self, x, width, groups):
        return functional.group_norm(x, groups, *self._take(2))

    def layer_norm(self, x, width):
        return functional.layer_norm(x, (width,), *self._take(2))

    def rms_norm(self, x, width):
        return functional.rms_norm(x, (width,), *self._take(1), eps=1e-6)

    def embedding(self, ids, rows, width):
        return functional.embedding(ids, *self._take(1))

    def sparse_embedding(self, ids, column, rows, width):
        return self._take(1)[0]

    def positions(self, x, length, width):
        return x + self._take(1)[0]

    def first_position(self, x):
        return x[:, 0]

    def attention(self, x, width, heads, key_heads, bias, causal, rotary, key_mask=None):
        size = width // heads
        parts = self.dense(x, width, None, bias).unflatten(-1, (-1, size))
        q, k, v = (part.transpose(1, 2) for part in parts.split([heads, key_heads, key_heads], 2))
        if rotary:
            speeds = 10000.0 ** (-torch.arange(0, size, 2, device=x.device) / size)
            angles = torch.arange(x.shape[1], device=x.device)[:, None] * speeds
            cos, sin = angles.cos(), angles.sin()
            halves = q.chunk(2, -1), k.chunk(2, -1)
            q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
        mask = None if key_mask is None else key_mask[:, None, None]
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, self._rate, causal, enable_gqa=key_heads < heads
        )
        return self.dense(mixed.transpose(1, 2).flatten(2), width, width, bias)

    def recurrent(self, x, kind, inputs, units):
        """The kernel behind `nn.LSTM` or `nn.GRU`. It wants the matrices as (out, in) in memory."""
        weights, bias, recurrent, recurrent_bias = self._take(4)
        zeros = x.new_zeros(1, len(x), units)
        flat = [weights.T, recurrent.T, bias, recurrent_bias]
        function, state = (torch.lstm, (zeros, zeros)) if kind == "lstm" else (torch.gru, zeros)
        return function(x, state, flat, True, 1, 0.0, True, False, True)[0]

    def cross_entropy(self, logits, labels):
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def binary_cross_entropy(self, logits, labels):
        return functional.binary_cross_entropy_with_logits(logits, labels)

    def squared_error(self, y, labels):
        return functional.mse_loss(y, labels.expand_as(y))
