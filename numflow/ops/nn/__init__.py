"""The composite ops of neural networks."""
