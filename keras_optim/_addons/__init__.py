"""What users add around an optimizer: callbacks, a loss scale, checks."""
