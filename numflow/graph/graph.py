"""To be deleted once its users are converted."""

from numflow.graph.core import Graph as Graph
from numflow.graph.core import GraphContents as GraphContents
from numflow.graph.core import contents as contents
from numflow.graph.names import Names as Names
