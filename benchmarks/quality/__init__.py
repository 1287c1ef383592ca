"""How low each optimizer gets the loss, after the same search."""
