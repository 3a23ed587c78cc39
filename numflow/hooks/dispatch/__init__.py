"""The monitored session, and how it decides which hooks to call and calls them."""

from numflow.hooks.support import interrupts as interrupts  # OLD
from numflow.hooks.support import sigterm as sigterm  # OLD
