"""The Keras class, its arguments, and what reports on it."""
