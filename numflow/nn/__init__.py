"""Layers, activations and losses."""

from numflow.nn.layer import Layer
from numflow.nn.layers import Dense, Dropout, Sequential
from numflow.nn.losses import squared_error
from numflow.nn.recurrent import GRU, LSTM
from numflow.ops.elementwise import relu, sigmoid, tanh
from numflow.ops.softmax import log_softmax, softmax, softmax_cross_entropy

__all__ = [
    "GRU",
    "LSTM",
    "Dense",
    "Dropout",
    "Layer",
    "Sequential",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
    "softmax_cross_entropy",
    "squared_error",
    "tanh",
]
