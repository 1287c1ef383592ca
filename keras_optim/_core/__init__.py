"""The step that every optimizer shares, and the shell around it."""
