"""`precision: auto`: the candidates, the step that races them, and those that take the winner's results."""
