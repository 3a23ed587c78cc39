from numflow.declarations.readers import BatchSource as BatchSource
from numflow.declarations.readers import datasets_in as datasets_in
