"""Files that hold a model, written so that they are whole or absent."""
