"""Ops that hold a user's function: scans, custom gradients and custom ops."""
