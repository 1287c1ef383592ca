"""Saves and loads the state of an optimizer."""
