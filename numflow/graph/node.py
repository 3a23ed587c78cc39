"""To be deleted once its users are converted."""

from numflow.graph.core import Node as Node
from numflow.graph.core import Operation as Operation
from numflow.graph.core import operands as operands
from numflow.graph.core import scans_of as scans_of
from numflow.graph.walk import ancestors as ancestors
from numflow.graph.walk import explain as explain
from numflow.graph.walk import label as label
from numflow.graph.walk import predecessors as predecessors
from numflow.graph.walk import written_by_user as written_by_user
