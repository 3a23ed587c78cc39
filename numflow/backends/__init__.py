"""Back ends: the kernels for a plan, and what runs them."""
