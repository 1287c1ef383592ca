"""Orthogonalisation and its coefficient tables."""
