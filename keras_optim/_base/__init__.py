"""The `Optimizer` class, and its helpers."""
