"""An optimizer's arguments, and how groups and rules get them."""
