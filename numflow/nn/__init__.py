"""Layers, activations and losses."""

from numflow.nn.batch_norm import BatchNorm
from numflow.nn.convolution import Conv1D, Conv2D
from numflow.nn.layer import Layer
from numflow.nn.layers import Dense, Dropout, Sequential
from numflow.nn.losses import squared_error
from numflow.nn.pooling import (
    AvgPool1D,
    AvgPool2D,
    Flatten,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1D,
    MaxPool2D,
)
from numflow.ops.elementwise import relu, sigmoid, tanh
from numflow.ops.softmax import log_softmax, softmax, softmax_cross_entropy

__all__ = [
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Layer",
    "MaxPool1D",
    "MaxPool2D",
    "Sequential",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
    "softmax_cross_entropy",
    "squared_error",
    "tanh",
]
