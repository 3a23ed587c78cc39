"""The compiler's passes. `compiler/pipeline.py` runs them in order."""
