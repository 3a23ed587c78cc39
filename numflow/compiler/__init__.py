"""From a graph to a plan: prune, expand, fuse, order, and place in memory. Knows no device."""
