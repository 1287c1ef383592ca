"""The step that all optimizers share. `step.py` reads in its order."""
