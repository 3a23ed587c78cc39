"""Layers, activations and losses."""

from numflow.nn import initializers, metrics
from numflow.nn.activations import elu, leaky_relu, silu, softplus
from numflow.nn.attention import MultiHeadAttention, dot_product_attention
from numflow.nn.batch_norm import BatchNorm
from numflow.nn.convolution import Conv1D, Conv2D
from numflow.nn.embedding import Embedding
from numflow.nn.layer import Layer
from numflow.nn.layer_norm import LayerNorm, RMSNorm
from numflow.nn.layers import Dense, Dropout, Sequential
from numflow.nn.losses import (
    absolute_error,
    huber,
    kl_divergence,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    squared_error,
    weighted_mean,
)
from numflow.nn.pooling import (
    AvgPool1D,
    AvgPool2D,
    Flatten,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1D,
    MaxPool2D,
)
from numflow.nn.recurrent import GRU, LSTM
from numflow.ops.math.elementwise import relu, sigmoid, tanh
from numflow.ops.nn.gelu import gelu
from numflow.ops.nn.softmax import log_softmax, softmax

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Layer",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "absolute_error",
    "dot_product_attention",
    "elu",
    "gelu",
    "huber",
    "initializers",
    "kl_divergence",
    "leaky_relu",
    "log_softmax",
    "metrics",
    "relu",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "squared_error",
    "tanh",
    "weighted_mean",
]
