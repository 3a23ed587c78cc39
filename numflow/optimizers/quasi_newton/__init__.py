"""L-BFGS and its line search."""
