"""Questions about a whole graph, which leave it unchanged."""
