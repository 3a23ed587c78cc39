"""Layers and functions for images, volumes and signals. Channels are the last axis."""
