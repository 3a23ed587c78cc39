"""To be deleted once its users are converted."""

from numflow.functions import function as function
from numflow.functions import grad as grad
from numflow.functions import value_and_grad as value_and_grad
