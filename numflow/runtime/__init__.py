"""Sessions: they hold the state of a graph, and run plans on a device."""
