"""Folding preprocessing and decoding into the ends of a graph."""
