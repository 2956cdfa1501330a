"""Rewrites that preserve what a graph computes, and the shape inference that they rely on."""
