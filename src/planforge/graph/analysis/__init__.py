"""Analyses of a whole graph, which leave it unchanged."""
