"""Dividing a bound plan among threads, and the native loop that runs it."""
