"""The settings of a `Variable` that numflow's own packages read and change."""

from typing import Any

from numflow.graph.core import Variable


def initial_value(variable: Variable) -> Any:
    """The array that `variable` starts from, or the tensor that each session evaluates for it."""
    return variable._initial_value


def has_sparse_gradient(variable: Variable) -> bool:
    """Whether optimizers update only the rows of `variable` that a step reads."""
    return bool(variable._has_sparse_gradient)


def is_embedding(variable: Variable) -> bool:
    """Whether `variable` is a table whose rows are looked up, sparsely or not."""
    return variable._has_sparse_gradient is not None


def set_sparse_gradient(variable: Variable, is_sparse: bool) -> None:
    """Marks `variable` as an embedding, and sets what `has_sparse_gradient` returns for it."""
    variable._has_sparse_gradient = is_sparse


def set_trainable(variable: Variable, trainable: bool) -> None:
    """Sets `variable.trainable` without telling the training ops."""
    variable._trainable = trainable


def one_member(variable: Variable) -> Variable:
    """`variable` as its layer sees it: without the leading axes of any ensembles."""
    return variable if variable._member is None else one_member(variable._member)


def set_member(stack: Variable, member: Variable) -> None:
    """Records that `member` stands for each row of an ensemble's variable `stack`."""
    stack._member = member
