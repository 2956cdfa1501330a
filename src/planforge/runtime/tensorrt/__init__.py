"""Importing TensorRT, and what building and inference share: its versions, logs, types and plugins."""
