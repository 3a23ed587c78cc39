"""Layers, activations and losses."""

from numflow.nn import initializers, metrics
from numflow.nn.activations import elu, leaky_relu, silu, softplus
from numflow.nn.attention import MultiHeadAttention, dot_product_attention
from numflow.nn.batch_norm import BatchNorm
from numflow.nn.embedding import Embedding
from numflow.nn.ensemble import Ensemble
from numflow.nn.key_value_cache import KeyValueCache
from numflow.nn.layer import Layer
from numflow.nn.layer_norm import GroupNorm, LayerNorm, RMSNorm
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
from numflow.nn.recurrent import GRU, LSTM
from numflow.nn.rotary import rotary_embedding
from numflow.nn.vision.convolution import (
    Conv1D,
    Conv2D,
    Conv3D,
    ConvTranspose1D,
    ConvTranspose2D,
    ConvTranspose3D,
)
from numflow.nn.vision.functions import conv, conv_transpose
from numflow.nn.vision.pooling import (
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    Flatten,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)
from numflow.nn.vision.resizing import AdaptiveAvgPool, AdaptiveMaxPool, Resize, resize
from numflow.ops.math.elementwise import relu, sigmoid, tanh
from numflow.ops.nn.gelu import gelu
from numflow.ops.nn.softmax import log_softmax, softmax

__all__ = [
    "GRU",
    "LSTM",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "ConvTranspose3D",
    "Dense",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "KeyValueCache",
    "Layer",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MultiHeadAttention",
    "RMSNorm",
    "Resize",
    "Sequential",
    "absolute_error",
    "conv",
    "conv_transpose",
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
    "resize",
    "rotary_embedding",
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
