"""To be deleted once its users are converted."""

from numflow.graph.core import Tensor as Tensor
from numflow.graph.core import type_of as type_of
