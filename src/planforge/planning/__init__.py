"""Working out which steps are due and why, and running them."""
