"""Which weight is which matrix, and which rule it gets."""
