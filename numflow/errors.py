"""The errors that numflow raises."""

__all__ = [
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NonFiniteError",
    "NotFoundError",
    "NumflowError",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "UnavailableError",
]


class NumflowError(Exception):
    """The base class of all of numflow's errors."""


class InvalidArgumentError(NumflowError, ValueError):
    """A shape, dtype, index or setting is wrong."""


class OutOfRangeError(NumflowError):
    """A dataset has no batch left."""


class DeadlineExceededError(NumflowError, TimeoutError):
    """A wait ran out of time."""


class CancelledError(NumflowError):
    """A wait was cancelled."""


class NotFoundError(NumflowError):
    """A name or a file does not exist."""


class FailedPreconditionError(NumflowError):
    """The call is not possible in the present state, such as on a closed session."""


class ResourceExhaustedError(NumflowError):
    """There is not enough memory or disk space."""


class DataLossError(NumflowError):
    """Stored data is damaged."""


class UnavailableError(NumflowError):
    """A device or peer cannot be reached."""


class NonFiniteError(NumflowError):
    """A value that must be finite is NaN or infinite."""
