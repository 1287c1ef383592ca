"""Orthogonalisation, and norms that do not overflow."""
