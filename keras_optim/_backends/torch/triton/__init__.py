"""Triton kernels that reach all weights of a shape through their addresses."""
