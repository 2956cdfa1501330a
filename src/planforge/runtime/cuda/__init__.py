"""CUDA, through whichever Python binding is installed."""
