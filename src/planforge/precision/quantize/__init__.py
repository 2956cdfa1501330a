"""INT8 and FP8: where Q/DQ nodes go, and their scales and weights."""
