"""Models that run without the code that built them: numflow's own file, and ONNX."""
