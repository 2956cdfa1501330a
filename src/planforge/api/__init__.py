"""`planforge.Project`, and what its methods return."""
