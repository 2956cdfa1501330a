"""Looking after the store: checking it, and freeing what nothing needs."""
