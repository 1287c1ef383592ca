"""How an `OrthogonalRule` runs: its passes, its stacks and their strips."""
