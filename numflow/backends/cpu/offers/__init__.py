"""For each op with generated kernels of its own: when the CPU uses them, and their tasks."""

from numflow.backends.cpu.offers import attention as attention
from numflow.backends.cpu.offers import convolution as convolution
from numflow.backends.cpu.offers import lapack as lapack
from numflow.backends.cpu.offers import lookups as lookups
from numflow.backends.cpu.offers import output_layers as output_layers
from numflow.backends.cpu.offers import pooling as pooling
from numflow.backends.cpu.offers import sorting as sorting
from numflow.backends.cpu.offers import sparse as sparse
