"""Readers of the label formats that users have. They need no NumPy and open no picture."""
