"""The library that reads a table, trains a model on it and predicts from it.

The command line and `numflow.estimators` are layers over this package. It prints nothing. Its
modules are imported one by one, so that `settings`, `fitting` and `perceptron` work without
pyarrow. Advice in error messages names the command line's flags.
"""
