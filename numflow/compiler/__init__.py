"""From a graph to a plan: prune, expand, merge, fuse, order, and place in memory. Knows no device."""
